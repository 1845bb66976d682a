"""A step's operands: flat memory that is addressed through strides, and the formulas fused into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te, tirx

from convsmith.core.formula import COPY
from convsmith.core.operations import Access, Fused

from .formula import evaluate, named
from .signature import Signature
from .stages import Expr, live, where

Pad = Callable[[Expr, Sequence[Expr]], Expr]  # the value where the conditions hold, and else padding


@dataclass(frozen=True)
class Strided:
    tensor: te.Tensor
    strides: tuple[int, ...]
    first: int

    @staticmethod
    def declare(signature: Signature, name: str, access: Access, shape: Sequence[int]) -> "Strided":
        tensor = signature.tensor(name, (access.span(shape),), access.dtype)
        return Strided(tensor, access.strides, access.first(shape))

    def place(self, index: Sequence[Expr]) -> tuple[Expr]:
        return (
            sum(
                (i * live(step) for i, step in zip(index, self.strides, strict=True) if step),
                live(self.first),
            ),
        )

    def __call__(self, index: Sequence[Expr]) -> Expr:
        return self.tensor(*self.place(index))


def operand_names(x: Fused, y: Fused, *constants: str) -> list[str]:
    """In the order of a call."""
    return ["x", *constants, *_others("x", x), *_others("y", y), "y"]


class Passage:
    """The formula that a step's x passes through in its load, or its result in its finish."""

    def __init__(self, signature: Signature, name: str, fused: Fused, shape: Sequence[int]) -> None:
        self.memory, self._fused = Strided.declare(signature, name, fused.access, shape), fused
        pairs = zip(_others(name, fused), fused.others, strict=True)
        self._others = [Strided.declare(signature, *pair, shape) for pair in pairs]

    def load(self, index: Sequence[Expr], conditions: Sequence[Expr], dtype: str, pad: Pad) -> Expr:
        """Nothing is read unless the conditions hold. Named terms can't stand under one, so the loads do."""
        if self._fused.formula == COPY:
            return pad(self.memory(index).astype(dtype), conditions)
        inputs = [where(conditions, each(index)) for each in (self.memory, *self._others)]
        return named(evaluate(self._fused.formula, inputs, dtype), lambda value: pad(value, conditions))

    def finish(self, value: Expr, index: Sequence[Expr]) -> Expr:
        inputs = [tirx.convert(value), *(each(index) for each in self._others)]
        return evaluate(self._fused.formula, inputs, self._fused.access.dtype)


def _others(name: str, fused: Fused) -> list[str]:
    return [f"{name}_operand{i}" for i in range(len(fused.others))]

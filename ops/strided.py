"""A step's operands: flat memory that is addressed through strides, and the formulas fused into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tvm import tirx

from convsmith.core.formula import COPY
from convsmith.core.operands import Access, Operand
from convsmith.core.sizes import Dim

from .formula import evaluate, named, stored_type
from .stages import Expr, live, where

Pad = Callable[[Expr, Sequence[Expr]], Expr]  # the value where the conditions hold, and else padding


class Declarer(Protocol):
    """A `Signature` or a `LoopNest`."""

    def tensor(self, name: str, shape: Sequence[Dim], dtype: str) -> Any: ...


@dataclass(frozen=True)
class Strided:
    tensor: Any
    strides: tuple[Dim, ...]
    first: Dim

    @staticmethod
    def declare(function: Declarer, name: str, access: Access, shape: Sequence[Dim]) -> "Strided":
        tensor = function.tensor(name, (access.span(shape),), stored_type(access.dtype))
        return Strided(tensor, access.strides, access.first(shape))

    @staticmethod
    def each(function: Declarer, operands: Sequence[Operand], name: str = "x") -> list["Strided"]:
        return [
            Strided.declare(function, f"{name}{i}", each.access, each.shape)
            for i, each in enumerate(operands)
        ]

    def place(self, index: Sequence[Expr]) -> tuple[Expr]:
        return (
            sum(
                (i * live(step) for i, step in zip(index, self.strides, strict=True) if step),
                live(self.first),
            ),
        )

    def __call__(self, index: Sequence[Expr]) -> Expr:
        return self.tensor(*self.place(index))


def operand_names(x: Operand, y: Operand, *constants: str) -> list[str]:
    """Lists them in the order of a call."""
    return ["x", *constants, *_others("x", x), *_others("y", y), "y"]


class FusedTensor:
    """An input with its prologue, or a result with its epilogue."""

    def __init__(self, function: Declarer, name: str, operand: Operand, shape: Sequence[Dim]) -> None:
        pairs = zip(_others(name, operand), operand.others, strict=True)
        self.others, self._operand = [Strided.declare(function, *pair, shape) for pair in pairs], operand
        self.memory = Strided.declare(function, name, operand.access, shape)

    def load(self, index: Sequence[Expr], conditions: Sequence[Expr], pad: Pad) -> Expr:
        """Nothing is read unless the conditions hold. Named terms can't stand under one, so the loads do."""
        if self._operand.formula == COPY:
            return pad(self.memory(index), conditions)
        inputs = [where(conditions, each(index)) for each in (self.memory, *self.others)]
        return named(evaluate(self._operand.formula, inputs), lambda value: pad(value, conditions))

    def epilogue(self, value: Expr, index: Sequence[Expr]) -> Expr:
        return evaluate(self._operand.formula, [tirx.convert(value), *(each(index) for each in self.others)])


def _others(name: str, operand: Operand) -> list[str]:
    return [f"{name}_operand{i}" for i in range(len(operand.others))]

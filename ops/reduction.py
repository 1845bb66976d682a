"""The operands of a reduction, over whole axes or over the windows of a pool."""

from collections.abc import Iterable, Sequence

from tvm import te, tirx

from convsmith.core.operands import Operand
from convsmith.graph.reduce import neutral

from .formula import OPERATORS, named, stored_type
from .signature import Signature
from .stages import Expr, where
from .strided import FusedTensor, operand_names


class Reduction:
    """A schedule says how the terms are grouped."""

    def __init__(self, how: str, x: Operand, y: Operand) -> None:
        self._how, self.signature = how, Signature(*operand_names(x, y))
        self.x, self.y = (
            FusedTensor(self.signature, "x", x, x.shape),
            FusedTensor(self.signature, "y", y, y.shape),
        )
        self.dtype = stored_type(x.loaded_type)
        self._neutral = tirx.const(neutral(how, x.loaded_type) + 0, self.dtype)

    def term(self, index: Sequence[Expr], conditions: Sequence[Expr]) -> Expr:
        """It has no effect unless the conditions hold."""
        return self.x.load(index, conditions, lambda value, inside: where(inside, value, self._neutral))

    def over(self, term: Expr, axes: Iterable[Expr]) -> Expr:
        if self._how == "add":
            return te.sum(term, list(axes))
        joined = te.comm_reducer(lambda a, b: self._joined(a, b), lambda _: self._neutral, self._how)
        return joined(term, list(axes))

    def _joined(self, total: Expr, term: Expr) -> Expr:
        return named(term, lambda value: OPERATORS[self._how](total, value))

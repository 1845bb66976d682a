"""Sums and maxima: over whole axes, and over the windows of a pool."""

from collections.abc import Iterable, Sequence

from tvm import te, tirx

from convsmith.core.operations import Pool, Reduce

from .signature import Signature
from .stages import Expr, where
from .strided import Passage, operand_names


class Reduction:
    """The operands of either. A schedule says how the terms are grouped."""

    def __init__(self, operation: Reduce | Pool, x_shape: Sequence[int], y_shape: Sequence[int]) -> None:
        self._is_sum, x = operation.kind == "sum", operation.x
        self.signature = Signature(*operand_names(x, operation.y))
        self.x = Passage(self.signature, "x", x, x_shape)
        self.y = Passage(self.signature, "y", operation.y, y_shape)
        # The largest of 8-bit values is found among those, four times as many to a vector.
        self.dtype = "float32" if self._is_sum or x.formula.operators else x.access.dtype

    def term(self, index: Sequence[Expr], conditions: Sequence[Expr]) -> Expr:
        """Without effect unless the conditions hold."""
        return self.x.load(index, conditions, self.dtype, self._padded)

    def over(self, term: Expr, axes: Iterable[Expr]) -> Expr:
        largest = te.comm_reducer(lambda a, b: tirx.max(a, b), lambda dtype: self._neutral(dtype), "largest")
        return (te.sum if self._is_sum else largest)(term, list(axes))

    def _padded(self, value: Expr, conditions: Sequence[Expr]) -> Expr:
        return where(conditions, value, self._neutral(self.dtype))

    def _neutral(self, dtype: str) -> Expr:
        if self._is_sum:
            return tirx.const(0, dtype)
        return tirx.const(float("-inf"), "float32") if self.dtype == "float32" else tirx.min_value(self.dtype)

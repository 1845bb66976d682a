"""Maps and resampling: each element of the result from a few of the operands'."""

import functools
import operator
from collections.abc import Callable, Sequence

from convsmith.core.operations import Map, Resample

from .formula import evaluate
from .signature import Signature
from .stages import Expr, opaque
from .strided import Strided

Value = Callable[[Sequence[Expr]], Expr]


def declare(operation: Map | Resample) -> tuple[Signature, Value, Strided]:
    """The function's signature, the value at an index, and where it goes."""
    names = [f"x{i}" for i in range(len(operation.inputs))]
    signature, shape = Signature(*names, "y"), operation.shape
    if isinstance(operation, Resample):
        value = _resampled(signature, operation)
    else:
        inputs = [
            Strided.declare(signature, *pair, shape) for pair in zip(names, operation.inputs, strict=True)
        ]

        def value(index: Sequence[Expr]) -> Expr:
            return evaluate(operation.formula, [each(index) for each in inputs], operation.result.dtype)

    return signature, value, Strided.declare(signature, "y", operation.result, shape)


def _resampled(signature: Signature, operation: Resample) -> Value:
    """Each operand gets one more axis: x the one that is picked along, and the tables their taps."""
    lasts = [(operation.step, operation.size), *[(1, operation.taps)] * (len(operation.inputs) - 1)]
    x, table, *weights = (
        Strided.declare(
            signature, f"x{i}", each._replace(strides=(*each.strides, step)), (*operation.shape, size)
        )
        for i, (each, (step, size)) in enumerate(zip(operation.inputs, lasts, strict=True))
    )

    def term(index: Sequence[Expr], tap: int) -> Expr:
        picked = x([*index, opaque(table([*index, tap]))])
        return picked * weights[0]([*index, tap]) if weights else picked

    return lambda index: functools.reduce(operator.add, (term(index, tap) for tap in range(operation.taps)))

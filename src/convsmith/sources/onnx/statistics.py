"""Pools, reductions and normalizations."""

import functools
import math
from collections.abc import Callable

from convsmith.core.errors import UnsupportedError
from convsmith.core.geometry import Axis
from convsmith.core.sizes import Dim, bounds, is_dynamic
from convsmith.graph import normalization
from convsmith.graph.elementwise import apply, where
from convsmith.graph.operation import Run
from convsmith.graph.pad import pad
from convsmith.graph.pool import average_pool, pool
from convsmith.graph.reduce import How, log_sum_exp, mean, norm, reduce
from convsmith.graph.scan import scan
from convsmith.graph.structure import Tensor, constant
from convsmith.graph.views import reshape, sliced, squeeze

from . import windows
from .call import Call, translates

_OF_ANY: dict[str, How] = {"Sum": "add", "Prod": "mul", "Max": "max", "Min": "min"}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **{f"Reduce{name}": functools.partial(reduce, how) for name, how in _OF_ANY.items()},
    "ReduceMean": mean,
    "ReduceL1": functools.partial(norm, order=1),
    "ReduceSumSquare": lambda x, axes: reduce("add", x * x, axes),
}
_REDUCTIONS_OF_FLOATS: dict[str, Callable[..., Tensor]] = {
    "ReduceL2": functools.partial(norm, order=2),
    "ReduceLogSum": lambda x, axes: apply("log", reduce("add", x, axes)),
    "ReduceLogSumExp": log_sum_exp,
}


@translates(*_REDUCTIONS, *_REDUCTIONS_OF_FLOATS)
def _reduction(call: Call) -> Tensor:
    x = call[0] if call.operator in _REDUCTIONS else call.floats()
    every = () if call.option("noop_with_empty_axes") else range(x.rank)
    axes = call.axes(call.numbers(1, "axes") or every)
    result = (_REDUCTIONS | _REDUCTIONS_OF_FLOATS)[call.operator](x, axes)
    return result if call.option("keepdims", 1) else squeeze(result, axes)


@translates("CumSum", "CumProd")
def _running(call: Call) -> Tensor:
    (axis,), is_exclusive, is_reversed = (
        call.axes(call.numbers(1)),
        call.option("exclusive"),
        call.option("reverse"),
    )
    return scan(
        "add" if call.operator == "CumSum" else "mul",
        call[0],
        axis,
        is_exclusive=is_exclusive,
        is_reversed=is_reversed,
    )


@translates("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Tensor:
    axes = range(2, call[0].rank)
    return reduce("max", call[0], axes) if "Max" in call.operator else mean(call[0], axes)


@translates("MaxPool")
def _max_pool(call: Call) -> Tensor:
    call.ignores("storage_order")  # it concerns the indices
    return pool("max", call[0], _window(call)[0])


@translates("AveragePool")
def _average_pool(call: Call) -> Tensor:
    axes, pairs = _window(call)
    if not call.option("count_include_pad"):
        return average_pool(call.real(), axes, [(0, 0)] * len(axes))
    if any(
        a.dilation > 1 and bounds(a.after - after)[1] > 0 for a, (_, after) in zip(axes, pairs, strict=True)
    ):
        raise UnsupportedError("its dilated window reaches past the padding")
    return average_pool(call.real(), axes, pairs)


@translates("LpPool", "GlobalLpPool")
def _norm_pool(call: Call) -> Tensor:
    x, order = call.real(), call.option("p", 2)
    powers = x * x if order == 2 else apply("pow", apply("abs", x), order)
    sums = (
        pool("add", powers, _window(call)[0])
        if call.operator == "LpPool"
        else reduce("add", powers, range(2, x.rank))
    )
    return apply("sqrt", sums) if order == 2 else apply("pow", sums, 1 / order)


def _window(call: Call) -> tuple[list[Axis], list[tuple[Dim, Dim]]]:
    axes = windows.window(call, call[0].shape[2:], call.option("kernel_shape"))
    pairs, is_automatic = windows.padding(axes, call), call.option("auto_pad", "NOTSET") != "NOTSET"
    if is_automatic and (
        call.option("ceil_mode") or any(a.dilation > 1 or a.stride > a.kernel for a in axes)
    ):
        raise UnsupportedError("ONNX Runtime pads it otherwise than ONNX does")
    if any(
        not is_dynamic(a.size) and a.size + sum(pair) < a.span for a, pair in zip(axes, pairs, strict=True)
    ):
        raise UnsupportedError("its window is larger than its input")
    return windows.completed(axes, pairs, call, rounds_up=bool(call.option("ceil_mode"))), pairs


def as_rows(call: Call) -> tuple[Tensor, int]:
    """Returns the input and the axis of a softmax.

    Before opset 13, all axes from that one on count as one.
    """
    if call.opset >= 13:
        return call.floats(), call.axis(-1)
    shape, axis = call[0].shape, call.axis(1)
    return reshape(call.floats(), (*shape[:axis], math.prod(shape[axis:]))), axis


@translates("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Tensor:
    (x, axis), function = (
        as_rows(call),
        normalization.softmax if call.operator == "Softmax" else normalization.log_softmax,
    )
    return reshape(function(x, [axis]), call[0].shape)


@translates("BatchNormalization")
def _batch_normalization(call: Call) -> Tensor:
    call.ignores("momentum")
    if call.outputs > 1:
        raise UnsupportedError("it is in training mode")
    return normalization.batch_norm(call[0], call[1], call[2], call[3], call[4], _epsilon(call))


@translates("LayerNormalization")
def _layer_normalization(call: Call) -> list[Tensor]:
    return normalization.layer_norm(
        call.real(), range(call.axis(-1), call[0].rank), call[1], call.given(2), _epsilon(call)
    )


@translates("RMSNormalization")
def _rms_normalization(call: Call) -> Tensor:
    return normalization.rms_norm(call.real(), range(call.axis(-1), call[0].rank), call[1], _epsilon(call))


@translates("InstanceNormalization", "GroupNormalization")
def _group_normalization(call: Call) -> Tensor:
    x = call.real()
    return normalization.group_norm(
        x, int(call.option("num_groups", x.shape[1])), call[1], call[2], _epsilon(call)
    )


def _epsilon(call: Call) -> float:
    return float(call.option("epsilon", 1e-5))


@translates("LpNormalization")
def _normalize(call: Call) -> Tensor:
    length = norm(call.real(), [call.axis(-1)], call.option("p", 2))
    return where(apply("equal", length, 0), 0, call[0] / length)


@translates("LRN")
def _local_response(call: Call) -> Tensor:
    x, size = call.real(), call.option("size")
    pairs = [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)]
    squares = pad(x * x, pairs, "constant", constant(0, x.dtype))
    first, *others = (sliced(squares, 1, Run(shift, x.shape[1])) for shift in range(size))
    scale = sum(others, first) * (call.option("alpha", 1e-4) / size) + call.option("bias", 1.0)
    return x * apply("exp", apply("log", scale) * -call.option("beta", 0.75))

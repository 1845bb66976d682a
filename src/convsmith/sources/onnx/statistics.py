"""Pools, reductions, normalizations and Softmax."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convsmith.core import graph
from convsmith.core.elements import BYTE_TYPES
from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.geometry import Axis
from convsmith.core.graph import Node, apply, mean, reduce, reshape
from convsmith.core.sizes import Dim, bounds, is_open, larger, smaller

from . import windows
from .call import Call, translates

_REDUCTIONS: dict[str, Callable[..., Node]] = {
    "ReduceSum": functools.partial(reduce, "sum"),
    "ReduceMax": functools.partial(reduce, "max"),
    "ReduceMean": mean,
    "ReduceMin": lambda x, axes: reduce("max", x * -1.0, axes) * -1.0,
    "ReduceL1": lambda x, axes: reduce("sum", apply("abs", x), axes),
    "ReduceL2": lambda x, axes: apply("sqrt", reduce("sum", x * x, axes)),
    "ReduceSumSquare": lambda x, axes: reduce("sum", x * x, axes),
}


@translates(*_REDUCTIONS)
def _reduction(call: Call) -> Node:
    x = call.real()
    every = () if call.options.get("noop_with_empty_axes") else range(x.rank)
    axes = call.axes(call.numbers(1, "axes") or every)
    result: Node = _REDUCTIONS[call.operator](x, axes)
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return result if call.options.get("keepdims", 1) else reshape(result, kept)


@translates("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Node:
    axes = range(2, call[0].rank)
    return reduce("max", call.real(), axes) if "Max" in call.operator else mean(call.real(), axes)


@translates("MaxPool", "AveragePool")
def _pool(call: Call) -> Node:
    is_max, options = call.operator == "MaxPool", call.options
    x = call[0] if is_max and call[0].dtype in BYTE_TYPES else call.real()
    window = windows.window(x.shape[2:], options["kernel_shape"], options)
    pairs = windows.padding(window, options)
    rounds_up = bool(options.get("ceil_mode")) and options.get("auto_pad", "NOTSET") == "NOTSET"
    axes = tuple(
        _with_outputs(axis, *pair, options, rounds_up) for axis, pair in zip(window, pairs, strict=True)
    )
    how = "max" if is_max else "sum"
    if all(a.out == a.dilation == 1 and a.kernel - a.before >= a.size for a in axes):
        pooled = reduce(how, x, range(2, x.rank))
    else:
        pooled = _pooled(how, x, axes)
    if is_max:
        return pooled
    overhangs = any(
        a.dilation > 1 and bounds(a.after - after)[1] > 0 for a, (_, after) in zip(axes, pairs, strict=True)
    )
    if overhangs and options.get("count_include_pad"):
        raise ArgumentError("ONNX and ONNX Runtime disagree on the mean of a dilated window past the padding")
    counted = pairs if options.get("count_include_pad") else [(0, 0)] * len(axes)
    if is_open(*x.shape[2:]):
        return _averaged(pooled, axes, counted)
    counts = functools.reduce(
        np.multiply.outer, (_taps_inside(a, *pair) for a, pair in zip(axes, counted, strict=True))
    )
    shares = (1 / np.maximum(counts, 1)).astype("float32")
    return pooled * (shares if np.ptp(shares) else float(shares.flat[0]))


def _pooled(how: str, x: Node, axes: Sequence[Axis]) -> Node:
    window, shape = tuple(axis.settled() for axis in axes), (*x.shape[:2], *(axis.out for axis in axes))
    return Node("pool", (x,), shape, x.dtype, {"how": how, "window": window})


def _averaged(sums: Node, axes: Sequence[Axis], counted: Sequence[tuple[Dim, Dim]]) -> Node:
    """Without the sizes there is no table of how many taps count, so a pool over ones finds that."""
    axes = [
        a._replace(size=a.size + sum(pair), before=a.before - pair[0])
        for a, pair in zip(axes, counted, strict=True)
    ]
    if all(bounds(a.before)[1] <= 0 and bounds(a.after)[1] <= 0 for a in axes):
        return sums * (1 / math.prod(a.kernel for a in axes))
    ones = graph.expand(graph.constant(np.ones((), "float32")), (1, 1, *(a.size for a in axes)))
    return sums / apply("at_least", _pooled("sum", ones, axes), 1.0)


def _with_outputs(axis: Axis, before: Dim, after: Dim, options: dict[str, Any], rounds_up: bool) -> Axis:
    axis = windows.with_outputs(axis, before, after + (axis.stride - 1) * rounds_up, options)
    if rounds_up:  # no window starts in the padding
        begun = (before + axis.size - 1) // axis.stride + 1
        axis = axis._replace(out=smaller(axis.out, larger(axis.out - 1, begun)))
    if axis.out < 1:
        raise ArgumentError(f"its window spans {axis.span}, more than the padded input")
    return axis


def _taps_inside(axis: Axis, before: int, after: int) -> np.ndarray:
    at = np.arange(axis.out)[:, None] * axis.stride + np.arange(axis.kernel) * axis.dilation - axis.before
    return np.asarray(((at >= -before) & (at < axis.size + after)).sum(axis=1))


@translates("Softmax")
def _softmax(call: Call) -> Node:
    x = call.real()
    axes = [call.axis(-1)] if call.opset >= 13 else range(call.axis(1), x.rank)
    powers = apply("exp", x - reduce("max", x, axes))
    return powers * apply("div", 1.0, reduce("sum", powers, axes))


@translates("BatchNormalization")
def _batch_normalization(call: Call) -> Node:
    if call.options.get("training_mode"):
        raise UnsupportedError("it is in training mode")
    x, epsilon = call.real(), call.options.get("epsilon", 1e-5)
    gain, shift, centre, variance = (_by_channel(call.real(i), x) for i in range(1, 5))
    if any(each.kind != "constant" for each in (gain, shift, centre, variance)):
        return (x - centre) * (gain / apply("sqrt", variance + epsilon)) + shift
    scale = gain["value"] / np.sqrt(variance["value"].astype("float64") + epsilon)
    return x * scale.astype("float32") + (shift["value"] - centre["value"] * scale).astype("float32")


@translates("LayerNormalization")
def _layer_normalization(call: Call) -> list[Node]:
    x, axes = call.real(), range(call.axis(-1), call[0].rank)
    centre = mean(x, axes)
    scale = _inverse_deviation(call, mean(_squared(x - centre), axes))
    result = (x - centre) * scale * call.real(1)
    return [result + call.real(2) if call.given(2) else result, centre, scale]


@translates("RMSNormalization")
def _rms_normalization(call: Call) -> Node:
    x = call.real()
    return x * _inverse_deviation(call, mean(_squared(x), range(call.axis(-1), x.rank))) * call.real(1)


@translates("InstanceNormalization", "GroupNormalization")
def _group_normalization(call: Call) -> Node:
    """Channel by channel first, which is how memory runs; then over each group's channels."""
    x = call.real()
    (batch, channels), groups = x.shape[:2], call.options.get("num_groups", x.shape[1])

    def group_mean(values: Node) -> Node:
        each = mean(values, range(2, x.rank))
        if groups == channels:
            return each
        return reshape(
            _by_group(mean(reshape(each, (batch, groups, channels // groups)), [2]), channels), each.shape
        )

    gain, shift = (
        _by_channel(_by_group(reshape(p, (1, p.size, 1)), channels), x) for p in map(call.real, (1, 2))
    )
    centre = group_mean(x)
    return (x - centre) * (_inverse_deviation(call, group_mean(_squared(x - centre))) * gain) + shift


def _by_group(values: Node, channels: int) -> Node:
    """From `(batch, groups, 1)`, a value for each channel."""
    shape: Sequence[int] = (*values.shape[:2], channels // values.shape[1])
    return graph.expand(values, shape)


def _by_channel(values: Node, image: Node) -> Node:
    return reshape(values, (1, math.prod(image.shape[1:2]), *[1] * (image.rank - 2))[: image.rank])


def _squared(x: Node) -> Node:
    return x * x


def _inverse_deviation(call: Call, variance: Node) -> Node:
    return apply("div", 1.0, apply("sqrt", variance + call.options.get("epsilon", 1e-5)))

"""Operators that only move elements. Most become views, which cost nothing."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from convsmith.core import graph
from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.graph import Node, Run
from convsmith.core.sizes import MOST, Dim, agree, is_open, larger, require, smaller

from .call import Call, translates
from .integers import whole_numbers


@translates("Identity", "Dropout")
def _identity(call: Call) -> Node:
    if call.operator == "Dropout" and call.value(2, usual=False):
        raise UnsupportedError("it is in training mode")
    return call[0]


@translates("Shape")
def _shape(call: Call) -> Node:
    return whole_numbers(call[0].shape[call.options.get("start") : call.options.get("end")])


@translates("ConstantOfShape")
def _constant_of_shape(call: Call) -> Node:
    value = call.options["value"].numpy() if "value" in call.options else np.float32(0)
    return graph.expand(graph.constant(np.reshape(value, ())), call.numbers(0))


@translates("Reshape")
def _reshape(call: Call) -> Node:
    x, keeps_zeros = call[0], call.options.get("allowzero")
    shape = [size if size or keeps_zeros else x.shape[i] for i, size in enumerate(call.numbers(1))]
    rest = x.size // (math.prod(size for size in shape if size != -1) or 1)
    return graph.reshape(x, [rest if size == -1 else size for size in shape])


@translates("Flatten")
def _flatten(call: Call) -> Node:
    shape, axis = call[0].shape, call.options.get("axis", 1)
    return graph.reshape(call[0], (math.prod(shape[:axis]), math.prod(shape[axis:])))


@translates("Squeeze")
def _squeeze(call: Call) -> Node:
    shape = call[0].shape
    axes = call.axes(call.numbers(1, "axes", [i for i, size in enumerate(shape) if size == 1]))
    return graph.reshape(call[0], [size for i, size in enumerate(shape) if i not in axes])


@translates("Unsqueeze")
def _unsqueeze(call: Call) -> Node:
    given, sizes = call.numbers(1, "axes"), iter(call[0].shape)
    axes = call.axes(given, rank := call[0].rank + len(given))
    return graph.reshape(call[0], [1 if i in axes else next(sizes) for i in range(rank)])


@translates("Transpose")
def _transpose(call: Call) -> Node:
    order = call.axes(call.options.get("perm", range(call[0].rank)[::-1]))
    if sorted(order) != list(range(call[0].rank)):
        raise ArgumentError(f"its perm is {order}, for a tensor of shape {call[0].shape}")
    return graph.transpose(call[0], order)


@translates("Expand")
def _expand(call: Call) -> Node:
    return graph.expand(call[0], graph.broadcast(call[0].shape, call.numbers(1)))


@translates("Tile")
def _tile(call: Call) -> Node:
    return repeated(call[0], call.numbers(1), each_element=False)


def repeated(x: Node, counts: list[int], *, each_element: bool) -> Node:
    def interleaved(others: list[int]) -> list[int]:
        pairs = zip(x.shape, others, strict=True)
        return [size for pair in pairs for size in (pair if each_element else pair[::-1])]

    spread = graph.expand(graph.reshape(x, interleaved([1] * x.rank)), interleaved(counts))
    return graph.reshape(spread, [size * count for size, count in zip(x.shape, counts, strict=True)])


@translates("Concat")
def _concat(call: Call) -> Node:
    parts, axis = [call[i] for i in range(len(call.inputs))], call.axis(1)
    others = [(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts]
    if len({(part.dtype, part.rank) for part in parts}) > 1 or not all(
        all(map(agree, others[0], each)) for each in others
    ):
        raise ArgumentError(f"its inputs have the shapes {[part.shape for part in parts]}, or differ in type")
    return graph.concat(parts, axis)


@translates("Split")
def _split(call: Call) -> list[Node]:
    axis = call.axis(0)
    size = call[0].shape[axis]
    ends = list(
        itertools.accumulate(call.numbers(1, "split", [-(-size // call.outputs)] * call.outputs), initial=0)
    )
    return [graph.sliced(call[0], axis, _kept(size, a, b, 1)) for a, b in itertools.pairwise(ends)]


@translates("Slice")
def _slice(call: Call) -> Node:
    x, starts = call[0], call.numbers(1, "starts")
    axes, steps = (
        call.axes(call.numbers(3, "axes", range(len(starts)))),
        call.numbers(4, usual=[1] * len(starts)),
    )
    for axis, start, end, step in zip(axes, starts, call.numbers(2, "ends"), steps, strict=True):
        x = graph.sliced(x, axis, _kept(x.shape[axis], start, end, step))
    return x


def _kept(size: Dim, start: Dim, end: Dim, step: int) -> Run:
    def place(index: Dim, least: int, most: Dim) -> Dim:
        if not is_open(index) and abs(index) >= MOST - 1:
            return most if index > 0 else least
        return smaller(larger(index if index >= 0 else index + size, least), most)

    if step > 0:
        first, stop = place(start, 0, size), place(end, 0, size)
    else:
        first, stop = place(start, 0, size - 1), place(end, -1, size - 1)
    length = -((first - stop) // step)
    return Run(first, length if length >= 0 else 0, step)


@translates("Gather")
def _gather(call: Call) -> Node:
    x, axis, indices = call[0], call.axis(0), call.value(1)
    size, numbers = x.shape[axis], call.numbers(1)
    if not numbers or not -size <= min(numbers) <= max(numbers) < size:
        raise ArgumentError(f"its indices are none, or outside an axis of {size}")
    picked = picks(x, axis, [number if number >= 0 else number + size for number in numbers])
    return graph.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def picks(x: Node, axis: int, indices: Sequence[Dim]) -> Node:
    """A view, if they are evenly spaced."""
    steps = {b - a for a, b in itertools.pairwise(indices)} or {1}
    if len(steps) == 1 and (step := steps.pop()):
        return graph.sliced(x, axis, Run(indices[0], len(indices), int(step)))
    return graph.resample(x, axis, np.array(list(map(int, indices)))[:, None])


@translates("DepthToSpace")
def _depth_to_space(call: Call) -> Node:
    (batch, channels, height, width), block = call[0].shape, call.options["blocksize"]
    depth, is_depth_first = channels // block**2, call.options.get("mode", "DCR") == "CRD"
    parts = graph.reshape(
        call[0], (batch, *((depth, block, block) if is_depth_first else (block, block, depth)), height, width)
    )
    moved = graph.transpose(parts, (0, 1, 4, 2, 5, 3) if is_depth_first else (0, 3, 4, 1, 5, 2))
    return graph.reshape(moved, (batch, depth, height * block, width * block))


@translates("SpaceToDepth")
def _space_to_depth(call: Call) -> Node:
    (batch, channels, height, width), block = call[0].shape, call.options["blocksize"]
    parts = graph.reshape(call[0], (batch, channels, height // block, block, width // block, block))
    moved = graph.transpose(
        parts, (0, 1, 3, 5, 2, 4) if call.options.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    )
    return graph.reshape(moved, (batch, channels * block**2, height // block, width // block))


@translates("Pad")
def _pad(call: Call) -> Node:
    x, pads = call[0], call.numbers(1, "pads")
    axes, pairs = call.axes(call.numbers(3, usual=range(x.rank))), [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        kept = Run(larger(-before, 0), x.shape[axis] + smaller(before, 0) + smaller(after, 0))
        if kept.length < 1:
            raise UnsupportedError("it crops all of its input")
        x, pairs[axis] = graph.sliced(x, axis, kept), (larger(before, 0), larger(after, 0))
        if call.options.get("mode") in ("reflect", "wrap"):
            require(kept.length - 1 - larger(before, after), "needs an input longer than its padding")
    value = call.given(2) or graph.constant(np.array(call.options.get("value", 0), x.dtype))
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    mode = call.options.get("mode", "constant")
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise ArgumentError(f"its mode is {mode!r}")
    return Node("pad", (x, graph.reshape(value, ())), shape, x.dtype, {"pairs": pairs, "mode": mode})

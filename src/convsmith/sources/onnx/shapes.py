"""Operators that only move elements, or make a tensor from a shape. Most become views, which cost nothing."""

import math

import numpy as np

from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.sizes import Dim, are_equal, is_dynamic, require
from convsmith.graph import views
from convsmith.graph.concat import concat
from convsmith.graph.elementwise import apply, cast, iota, where
from convsmith.graph.pad import pad
from convsmith.graph.ratio import Ratio
from convsmith.graph.scalars import is_float
from convsmith.graph.structure import Tensor, constant, whole_numbers

from .call import Call, translates


@translates("Identity")
def _identity(call: Call) -> Tensor:
    return call[0]


@translates("Dropout")
def _dropout(call: Call) -> list[Tensor]:
    call.ignores("ratio", "seed", 1)
    if any(call.numbers(2)):
        raise UnsupportedError("it is in training mode")
    return [call[0], views.expand(constant(True), call[0].shape)][: 1 + (call.opset >= 12)]


@translates("Shape")
def _shape(call: Call) -> Tensor:
    return whole_numbers(call[0].shape[call.option("start") : call.option("end")])


@translates("Size")
def _size(call: Call) -> Tensor:
    return whole_numbers(call[0].size)


@translates("OptionalHasElement")
def _has_element(call: Call) -> Tensor:
    return constant(call.given(0) is not None)


@translates("ConstantOfShape")
def _constant_of_shape(call: Call) -> Tensor:
    value = call.option("value").numpy() if call.option("value") is not None else np.float32(0)
    return views.expand(constant(np.reshape(value, ())), _sizes(call, 0))


@translates("Range")
def _range(call: Call) -> Tensor:
    call.ignores("stash_type")
    (start,), (limit,), (step,) = (call.numbers(place) for place in range(3))
    dtype = call[0].dtype
    if not is_float(dtype):
        count = -((start - limit) // int(step))
    elif all(isinstance(each, float) for each in (start, limit, step)):
        count = math.ceil((limit - start) / step)
    else:
        count = Ratio.of(limit).plus(Ratio.of(start), -1).over(Ratio.of(step)).ceiling
    numbers = iota(count if count >= 1 else 0, dtype)
    return (numbers if step == 1 else numbers * step) + views.reshape(call[0], ())


@translates("EyeLike")
def _eye_like(call: Call) -> Tensor:
    rows, columns = (iota(size, "int32", axis, 2) for axis, size in enumerate(call[0].shape))
    return cast(apply("equal", rows + call.option("k", 0), columns), call.dtype("dtype", call[0].dtype))


@translates("Trilu")
def _triangle(call: Call) -> Tensor:
    rows, columns = (iota(size, "int64", axis, 2) for axis, size in enumerate(call[0].shape[-2:]))
    ends = call.given(1) or 0, columns - rows
    return where(apply("less_equal", *(ends if call.option("upper", 1) else ends[::-1])), call[0], 0)


@translates("Reshape")
def _reshape(call: Call) -> Tensor:
    x, keeps_zeros, shape = call[0], call.option("allowzero"), call.numbers(1)
    for size in filter(is_dynamic, shape):  # a size of 0 or -1 would have another meaning
        require(size - 1, "would have no output", is_assumption=True)
    shape = [size if size != 0 or keeps_zeros else x.shape[i] for i, size in enumerate(shape)]
    rest = x.size // (math.prod(size for size in shape if size != -1) or 1)
    return views.reshape(x, [rest if size == -1 else size for size in shape])


@translates("Flatten")
def _flatten(call: Call) -> Tensor:
    shape, axis = call[0].shape, call.option("axis", 1)
    return views.reshape(call[0], (math.prod(shape[:axis]), math.prod(shape[axis:])))


@translates("Squeeze")
def _squeeze(call: Call) -> Tensor:
    axes = call.axes(call.numbers(1, "axes"))
    return views.squeeze(call[0], axes or [i for i, size in enumerate(call[0].shape) if are_equal(size, 1)])


@translates("Unsqueeze")
def _unsqueeze(call: Call) -> Tensor:
    given, sizes = call.numbers(1, "axes"), iter(call[0].shape)
    axes = call.axes(given, rank := call[0].rank + len(given))
    return views.reshape(call[0], [1 if i in axes else next(sizes, 0) for i in range(rank)])


@translates("Transpose")
def _transpose(call: Call) -> Tensor:
    order = call.axes(call.option("perm", range(call[0].rank)[::-1]))
    if sorted(order) != list(range(call[0].rank)):
        raise ArgumentError(f"its perm is {order}, for a tensor of shape {call[0].shape}")
    return views.transpose(call[0], order)


@translates("Expand")
def _expand(call: Call) -> Tensor:
    return views.expand(call[0], views.broadcast(call[0].shape, _sizes(call, 1)))


@translates("Tile")
def _tile(call: Call) -> Tensor:
    return views.repeated(call[0], _sizes(call, 1), each_element=False)


def _sizes(call: Call, place: int) -> list[Dim]:
    sizes = call.numbers(place)
    if not all(is_dynamic(size) or size >= 0 for size in sizes):
        raise ArgumentError(f"its sizes are {sizes}")
    return sizes


@translates("Concat")
def _concat(call: Call) -> Tensor:
    return concat(call.every_input(), call.axis(1, max(each.rank for each in call.every_input())))


@translates("Split")
def _split(call: Call) -> list[Tensor]:
    axis, count = call.axis(0), call.option("num_outputs", call.outputs)
    size = call[0].shape[axis]
    each = -(-size // count)
    return views.split(
        call[0], axis, call.numbers(1, "split") or [*[each] * (count - 1), size - each * (count - 1)]
    )


@translates("Slice")
def _slice(call: Call) -> Tensor:
    x, starts = call[0], call.numbers(1, "starts")
    axes, steps = (
        call.axes(call.numbers(3, "axes", range(len(starts)))),
        call.numbers(4, usual=[1] * len(starts)),
    )
    for axis, start, end, step in zip(axes, starts, call.numbers(2, "ends"), map(int, steps), strict=True):
        end = (
            -end if step < 0 and end in (2**31 - 1, 2**63 - 1) else end
        )  # ONNX Runtime takes those for no end
        x = views.sliced(x, axis, views.python_slice(x.shape[axis], start, end, step))
    return x


@translates("DepthToSpace", "SpaceToDepth")
def _blocks(call: Call) -> Tensor:
    move = views.depth_to_space if call.operator == "DepthToSpace" else views.space_to_depth
    return move(call[0], call.option("blocksize"), is_depth_first=call.option("mode") == "CRD")


@translates("Pad")
def _pad(call: Call) -> Tensor:
    x, pads = call[0], call.numbers(1, "pads")
    axes, pairs = call.axes(call.numbers(3, usual=range(x.rank))), [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        pairs[axis] = before, after
    return pad(
        x, pairs, call.option("mode", "constant"), call.given(2) or constant(call.option("value", 0), x.dtype)
    )

"""The windows of ONNX's convolutions and pools."""

from collections.abc import Sequence
from typing import Any

from convsmith.core.errors import UnsupportedError
from convsmith.core.geometry import Axis, per_axis
from convsmith.core.layout import Layout
from convsmith.core.problem import Problem
from convsmith.core.sizes import Dim, is_open, larger, require


def convolution(
    x_shape: Sequence[int], w_shape: Sequence[int], options: dict[str, Any], is_transposed: bool, **more: Any
) -> Problem:
    """`more` are further keywords of the Problem; the layout is among them."""
    (batch, channels, *sizes), groups = x_shape, options.get("group", 1)
    axes = window(sizes, w_shape[2:], options)
    pairs = padding(axes, options)
    if is_transposed:
        axes, channels = _transposed(axes, options), w_shape[1] * groups
    else:
        axes = [with_outputs(axis, *pair, options) for axis, pair in zip(axes, pairs, strict=True)]
    axes = [axis.settled() for axis in axes]
    is_same = options.get("auto_pad") == "SAME_UPPER" and not is_transposed
    problem = Problem(
        Layout.named(more["layout"]).shape(batch, channels, [axis.size for axis in axes]),
        w_shape,
        stride=[axis.stride for axis in axes],
        padding="same"
        if is_same
        else [a.padding for a in axes]
        if is_transposed or is_open(*sizes)
        else pairs,
        dilation=[axis.dilation for axis in axes],
        groups=groups,
        direction="backward_data" if is_transposed else "forward",
        **more,
    )
    return problem._with(axes=axes) if any(axis.open for axis in axes) else problem


def with_outputs(axis: Axis, before: Dim, after: Dim, options: dict[str, Any]) -> Axis:
    is_same = options.get("auto_pad", "").startswith("SAME")
    room = axis.size - 1 if is_same else before + axis.size + after - axis.span
    require(room, f"has a window of {axis.span}; the input is too small")
    return axis._replace(out=room // axis.stride + 1, before=before)


def window(sizes: Sequence[int], kernel: Sequence[int], options: dict[str, Any]) -> list[Axis]:
    """Without outputs or padding."""
    if not 1 <= len(sizes) <= 3:
        raise UnsupportedError(f"it has {len(sizes)} spatial axes; expected 1 to 3")
    stride, dilation = (per_axis(key, options.get(key, 1), len(sizes)) for key in ("strides", "dilations"))
    return [Axis(n, 0, k, s, d, 0) for n, k, s, d in zip(sizes, kernel, stride, dilation, strict=False)]


def padding(axes: Sequence[Axis], options: dict[str, Any]) -> list[tuple[int, int]]:
    auto_pad, rank = options.get("auto_pad", "NOTSET"), len(axes)
    if auto_pad.startswith("SAME"):
        return [_split(larger(a._replace(out=-(-a.size // a.stride)).after, 0), auto_pad) for a in axes]
    pads = options.get("pads", [0] * 2 * rank) if auto_pad != "VALID" else [0] * 2 * rank
    return [(pads[i], pads[rank + i]) for i in range(rank)]


def _split(total: int, auto_pad: str) -> tuple[int, int]:
    """The odd one goes to the end only for SAME_UPPER."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def _transposed(axes: Sequence[Axis], options: dict[str, Any]) -> list[Axis]:
    """Those of the convolution whose data gradient it is."""
    auto_pad, rank, found = options.get("auto_pad", "NOTSET"), len(axes), []
    wanted = options.get("output_shape") or [a.size * a.stride for a in axes] * auto_pad.startswith("SAME")
    for i, (axis, (before, after)) in enumerate(zip(axes, padding(axes, options), strict=True)):
        full = (axis.size - 1) * axis.stride + axis.span + options.get("output_padding", [0] * rank)[i]
        size = wanted[i - rank] if wanted else full - before - after
        before = _split(larger(full - size, 0), auto_pad)[0] if wanted else before
        found.append(axis._replace(size=size, out=axis.size, before=before))
    return found

"""The windows of ONNX's convolutions and pools."""

from collections.abc import Sequence

from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.geometry import Axis, Padding, per_axis
from convsmith.core.sizes import Dim, is_dynamic, larger
from convsmith.graph.windows import with_outputs

from .call import Call


def of_convolution(
    call: Call, sizes: Sequence[Dim], kernel: Sequence[Dim]
) -> tuple[list[Axis], Padding | None]:
    """Returns the forward convolution's axes, and their padding where the model states it in numbers."""
    if list(call.option("kernel_shape", kernel)) != list(kernel):
        raise ArgumentError(f"its kernel_shape is not that of its weights, {tuple(kernel)}")
    axes = window(call, sizes, kernel)
    if call.operator == "ConvTranspose":
        return _transposed(call, axes), None
    pairs = padding(axes, call)
    stated = "same" if call.option("auto_pad") == "SAME_UPPER" else None if is_dynamic(*sizes) else pairs
    return completed(axes, pairs, call), stated


def completed(
    axes: Sequence[Axis], pairs: Sequence[tuple[Dim, Dim]], call: Call, *, rounds_up: bool = False
) -> list[Axis]:
    if _auto_pad(call).startswith("SAME"):
        return [
            a._replace(out=-(-a.size // a.stride), before=pair[0])
            for a, pair in zip(axes, pairs, strict=True)
        ]
    axes = [with_outputs(axis, *pair, rounds_up=rounds_up) for axis, pair in zip(axes, pairs, strict=True)]
    for axis in axes:
        if not is_dynamic(axis.out) and axis.out < 1:
            raise ArgumentError(f"its window spans {axis.span}, more than the padded input")
    return axes


def window(call: Call, sizes: Sequence[Dim], kernel: Sequence[Dim]) -> list[Axis]:
    """Returns axes without outputs or padding."""
    if not 1 <= len(sizes) <= 3:
        raise UnsupportedError(f"it has {len(sizes)} spatial axes; expected 1 to 3")
    stride, dilation = (per_axis(key, call.option(key, 1), len(sizes)) for key in ("strides", "dilations"))
    return [Axis(n, 0, int(k), s, d, 0) for n, k, s, d in zip(sizes, kernel, stride, dilation, strict=True)]


def padding(axes: Sequence[Axis], call: Call) -> list[tuple[Dim, Dim]]:
    rank = len(axes)
    pads = call.option("pads", [0] * 2 * rank)
    if _auto_pad(call).startswith("SAME"):
        return [_split(larger(a._replace(out=-(-a.size // a.stride)).after, 0), call) for a in axes]
    return [(0, 0) if _auto_pad(call) == "VALID" else (pads[i], pads[rank + i]) for i in range(rank)]


def _auto_pad(call: Call) -> str:
    return str(call.option("auto_pad") or "NOTSET")


def _split(total: Dim, call: Call) -> tuple[Dim, Dim]:
    """The odd one goes to the end only for SAME_UPPER."""
    before = total // 2 if _auto_pad(call) == "SAME_UPPER" else total - total // 2
    return before, total - before


def _transposed(call: Call, axes: Sequence[Axis]) -> list[Axis]:
    """Returns those of the convolution whose data gradient it is."""
    rank, found = len(axes), []
    wanted = call.option("output_shape") or [a.size * a.stride for a in axes] * _auto_pad(call).startswith(
        "SAME"
    )
    for i, (axis, (before, after)) in enumerate(zip(axes, padding(axes, call), strict=True)):
        full = (axis.size - 1) * axis.stride + axis.span + call.option("output_padding", [0] * rank)[i]
        size = wanted[i - rank] if wanted else full - before - after
        before = _split(larger(full - size, 0), call)[0] if wanted else before
        found.append(axis._replace(size=size, out=axis.size, before=before))
    return found

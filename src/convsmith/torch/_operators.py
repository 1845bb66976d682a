"""The `torch.library` operators. Their gradients are each other, so they can be differentiated again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _kernels
from ._kernels import Settings, result_shape

_SETTINGS = "int[] stride, int[] padding, int[] dilation, int groups, bool channels_last, int caller"
_library = torch.library.Library("convsmith", "DEF")
_library.define(
    f"convolution(Tensor x, Tensor w, Tensor? bias, SymInt[]? shape, bool transposed, bool keep, "
    f"{_SETTINGS}) -> Tensor"
)
_library.define(f"weight_gradient(Tensor x, Tensor dy, SymInt[] shape, {_SETTINGS}) -> Tensor")
convolution, weight_gradient = (
    torch.ops.convsmith.convolution.default,
    torch.ops.convsmith.weight_gradient.default,
)


def _settings(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], *rest: Any) -> Settings:
    return Settings(tuple(stride), tuple(padding), tuple(dilation), *rest)


def _convolution(
    x: Tensor, w: Tensor, bias: Any, shape: Any, transposed: bool, keep: bool, *settings: Any
) -> Tensor:
    own = _settings(*settings)
    return _kernels.convolve(
        x, w, bias, shape or result_shape(x.shape, w.shape, transposed, own), transposed, keep, own
    )


def _weight_gradient(x: Tensor, dy: Tensor, shape: Any, *settings: Any) -> Tensor:
    return _kernels.weight_gradient(x, dy, shape, _settings(*settings))


def _save_convolution(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.transposed, ctx.keep, ctx.settings = *inputs[4:6], Settings(*inputs[6:])


def _convolution_gradients(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    (x, w), needed, settings = ctx.saved_tensors, ctx.needs_input_grad, ctx.settings
    # Once for both.
    dy = dy.movedim(1, -1).contiguous().movedim(-1, 1) if settings.channels_last else dy.contiguous()
    pair = (dy, x) if ctx.transposed else (x, dy)
    dx = convolution(dy, w, None, x.shape, not ctx.transposed, ctx.keep, *settings) if needed[0] else None
    dw = weight_gradient(*pair, w.shape, *settings) if needed[1] else None
    db = dy.sum([0, *range(2, dy.dim())]) if needed[2] else None
    return dx, dw, db, *[None] * (len(needed) - 3)


def _save_gradient(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[3:]


def _gradient_gradients(ctx: Any, ddw: Tensor) -> tuple[Any, ...]:
    (x, dy), needed = ctx.saved_tensors, ctx.needs_input_grad
    dx = convolution(dy, ddw, None, x.shape, True, False, *ctx.settings) if needed[0] else None
    ddy = convolution(x, ddw, None, dy.shape, False, False, *ctx.settings) if needed[1] else None
    return dx, ddy, *[None] * (len(needed) - 2)


def _fake_convolution(
    x: Tensor, w: Tensor, bias: Any, shape: Any, transposed: bool, keep: bool, *settings: Any
) -> Tensor:
    own = _settings(*settings)
    return _kernels.empty_image(
        x, shape or result_shape(x.shape, w.shape, transposed, own), own.channels_last
    )


def _interpolate(x: Tensor, size: Any, scales: Any, mode: str, align_corners: bool | None) -> Tensor:
    """PyTorch's own, under a name that tracing doesn't take apart into index arithmetic."""
    return torch.nn.functional.interpolate(x, size, scales, mode, align_corners)


_library.define(
    "interpolate(Tensor x, SymInt[]? size, float[]? scales, str mode, bool? align_corners) -> Tensor"
)
_library.impl("interpolate", _interpolate, "CPU")
torch.library.register_fake("convsmith::interpolate", _interpolate, lib=_library)

for _operator, _run, _fake, _gradients, _save in (
    (convolution, _convolution, _fake_convolution, _convolution_gradients, _save_convolution),
    (
        weight_gradient,
        _weight_gradient,
        lambda x, dy, shape, *_: x.new_empty(shape),
        _gradient_gradients,
        _save_gradient,
    ),
):
    _library.impl(_operator, _run, "CPU")
    torch.library.register_fake(_operator, _fake, lib=_library)
    torch.library.register_autograd(_operator, _gradients, setup_context=_save, lib=_library)

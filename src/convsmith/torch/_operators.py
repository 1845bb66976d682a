"""The `torch.library` operators. Their gradients are each other, so they can be differentiated again.

Each has an overload `bare`, which skips autograd's Python, for graphs whose gradients are written out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _kernels
from ._kernels import Settings, result_shape

_SETTINGS = "int[] stride, int[] padding, int[] dilation, int groups, bool channels_last, int caller"
_SETTINGS += ", bool fast_math, str records"
_library = torch.library.Library("convsmith", "DEF")


def _define(name: str, arguments: str, run: Any, fake: Any) -> None:
    _library.define(f"{name}({arguments}) -> Tensor")
    _library.impl(name, run, "CPU")
    torch.library.register_fake(f"convsmith::{name}", fake, lib=_library)


def _settings(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], *rest: Any) -> Settings:
    return Settings(tuple(stride), tuple(padding), tuple(dilation), *rest)


def _convolution(
    x: Tensor, w: Tensor, bias: Any, shape: Any, transposed: bool, keep: bool, *rest: Any
) -> Tensor:
    settings = _settings(*rest)
    shape = shape or result_shape(x.shape, w.shape, transposed, settings)
    return _kernels.convolve(x, w, bias, shape, transposed, keep, settings)


def _fake_convolution(
    x: Tensor, w: Tensor, bias: Any, shape: Any, transposed: bool, keep: bool, *rest: Any
) -> Tensor:
    settings = _settings(*rest)
    shape = shape or result_shape(x.shape, w.shape, transposed, settings)
    return _kernels.empty_image(x, shape, settings.channels_last)


def _weight_gradient(x: Tensor, dy: Tensor, shape: Any, *rest: Any) -> Tensor:
    return _kernels.weight_gradient(x, dy, shape, _settings(*rest))


def _interpolate(x: Tensor, size: Any, scales: Any, mode: str, align_corners: bool | None) -> Tensor:
    """PyTorch's own, under a name that tracing doesn't take apart into index arithmetic."""
    return torch.nn.functional.interpolate(x, size, scales, mode, align_corners)


for _overload in ("", ".bare"):
    _define(
        f"convolution{_overload}",
        f"Tensor x, Tensor w, Tensor? bias, SymInt[]? shape, bool transposed, bool keep, {_SETTINGS}",
        _convolution,
        _fake_convolution,
    )
    _define(
        f"weight_gradient{_overload}",
        f"Tensor x, Tensor dy, SymInt[] shape, {_SETTINGS}",
        _weight_gradient,
        lambda x, dy, shape, *_: x.new_empty(shape),
    )
_define(
    "interpolate",
    "Tensor x, SymInt[]? size, float[]? scales, str mode, bool? align_corners",
    _interpolate,
    _interpolate,
)
convolution, weight_gradient = torch.ops.convsmith.convolution, torch.ops.convsmith.weight_gradient


def _save_convolution(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.transposed, ctx.keep, ctx.settings = *inputs[4:6], Settings(*inputs[6:])


def _convolution_gradients(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    (x, w), needed, settings = ctx.saved_tensors, ctx.needs_input_grad, ctx.settings
    # Once for both, and in a way that vmap can follow.
    dy = dy.movedim(1, -1).contiguous().movedim(-1, 1) if settings.channels_last else dy.contiguous()
    pair, overload = (dy, x) if ctx.transposed else (x, dy), "default" if torch.is_grad_enabled() else "bare"
    back, for_weights = getattr(convolution, overload), getattr(weight_gradient, overload)
    dx = back(dy, w, None, x.shape, not ctx.transposed, ctx.keep, *settings) if needed[0] else None
    dw = for_weights(*pair, w.shape, *settings) if needed[1] else None
    db = dy.sum([0, *range(2, dy.dim())]) if needed[2] else None
    return dx, dw, db, *[None] * (len(needed) - 3)


class EagerConvolution(torch.autograd.Function):
    """`convolution` where nothing watches the dispatcher. The operator's recording takes 0.3 ms a call."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        """Takes what `_kernels.convolve` does."""
        ctx.save_for_backward(*given[:2])
        ctx.transposed, ctx.keep, ctx.settings = given[4:]
        return _kernels.convolve(*given)

    backward = staticmethod(_convolution_gradients)


def _save_gradient(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[3:]


def _gradient_gradients(ctx: Any, ddw: Tensor) -> tuple[Any, ...]:
    (x, dy), needed = ctx.saved_tensors, ctx.needs_input_grad
    dx = convolution.default(dy, ddw, None, x.shape, True, False, *ctx.settings) if needed[0] else None
    ddy = convolution.default(x, ddw, None, dy.shape, False, False, *ctx.settings) if needed[1] else None
    return dx, ddy, *[None] * (len(needed) - 2)


torch.library.register_autograd(
    convolution.default, _convolution_gradients, setup_context=_save_convolution, lib=_library
)
torch.library.register_autograd(
    weight_gradient.default, _gradient_gradients, setup_context=_save_gradient, lib=_library
)

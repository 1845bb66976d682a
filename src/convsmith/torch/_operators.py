"""The `torch.library` operators. Their gradients are each other, so they can be differentiated again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _kernels
from ._kernels import Settings

_SETTINGS = "int[] stride, int[] padding, int[] dilation, int groups, bool channels_last"
_library = torch.library.Library("convsmith", "DEF")
_library.define(
    f"convolution(Tensor x, Tensor w, Tensor? bias, SymInt[] shape, bool transposed, bool keep, "
    f"{_SETTINGS}) -> Tensor"
)
_library.define(f"weight_gradient(Tensor x, Tensor dy, SymInt[] shape, {_SETTINGS}) -> Tensor")
_library.define(
    "fused(Tensor x, Tensor w, Tensor? bias, Tensor?[] norm, float eps, SymInt[] shape, bool transposed, "
    f"str? activation, {_SETTINGS}) -> Tensor"
)


def _settings(stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], *rest: Any) -> Settings:
    return Settings(tuple(stride), tuple(padding), tuple(dilation), *rest)


def _convolution(
    x: Tensor, w: Tensor, bias: Any, shape: Any, transposed: bool, keep: bool, *settings: Any
) -> Tensor:
    return _kernels.convolve(x, w, bias, (), 0, shape, _settings(*settings), transposed, None, keep)


def _weight_gradient(x: Tensor, dy: Tensor, shape: Any, *settings: Any) -> Tensor:
    return _kernels.weight_gradient(x, dy, shape, _settings(*settings))


def _fused(
    x: Tensor,
    w: Tensor,
    bias: Any,
    norm: Any,
    eps: float,
    shape: Any,
    transposed: bool,
    activation: Any,
    *settings: Any,
) -> Tensor:
    return _kernels.convolve(x, w, bias, norm, eps, shape, _settings(*settings), transposed, activation, True)


def _save_convolution(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.transposed, ctx.keep, *ctx.settings = inputs[4:]


def _convolution_gradients(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
    (x, w), needed, ops = ctx.saved_tensors, ctx.needs_input_grad, torch.ops.convsmith
    dy = (
        dy.movedim(1, -1).contiguous().movedim(-1, 1) if ctx.settings[-1] else dy.contiguous()
    )  # once for both
    pair = (dy, x) if ctx.transposed else (x, dy)
    dx = (
        ops.convolution(dy, w, None, x.shape, not ctx.transposed, ctx.keep, *ctx.settings)
        if needed[0]
        else None
    )
    dw = ops.weight_gradient(*pair, w.shape, *ctx.settings) if needed[1] else None
    db = dy.sum([0, *range(2, dy.dim())]) if needed[2] else None
    return dx, dw, db, *[None] * (len(needed) - 3)


def _save_gradient(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.settings = inputs[3:]


def _gradient_gradients(ctx: Any, ddw: Tensor) -> tuple[Any, ...]:
    (x, dy), needed, convolution = ctx.saved_tensors, ctx.needs_input_grad, torch.ops.convsmith.convolution
    dx = convolution(dy, ddw, None, x.shape, True, False, *ctx.settings) if needed[0] else None
    ddy = convolution(x, ddw, None, dy.shape, False, False, *ctx.settings) if needed[1] else None
    return dx, ddy, *[None] * (len(needed) - 2)


for _name, _run, _fake in (
    ("convolution", _convolution, lambda x, *rest: _kernels.empty_image(x, rest[2], rest[-1])),
    ("weight_gradient", _weight_gradient, lambda x, dy, shape, *_: x.new_empty(shape)),
    ("fused", _fused, lambda x, *rest: _kernels.empty_image(x, rest[4], rest[-1])),
):
    _library.impl(_name, _run, "CPU")
    torch.library.register_fake(f"convsmith::{_name}", _fake, lib=_library)
torch.library.register_autograd(
    "convsmith::convolution", _convolution_gradients, setup_context=_save_convolution, lib=_library
)
torch.library.register_autograd(
    "convsmith::weight_gradient", _gradient_gradients, setup_context=_save_gradient, lib=_library
)

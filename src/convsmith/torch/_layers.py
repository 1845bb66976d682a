"""What converted layers become: subclasses with the same parameters, and another `forward`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from . import _kernels, _operators  # noqa: F401 (it registers them)
from ._kernels import Settings

ACTIVATIONS = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.Hardswish: "hardswish",
    nn.Sigmoid: "sigmoid",
    nn.SiLU: "silu",
    nn.GELU: "gelu",
}


@dataclass(eq=False)
class Fold:
    """A convolution, and what only it feeds. While it is active, the convolution does their work."""

    conv: Any
    norm: Any
    activation: str | None

    def is_active(self) -> bool:
        return not (
            torch.is_grad_enabled() or self.conv.training or (self.norm is not None and self.norm.training)
        )

    def statistics(self) -> list[Tensor | None]:
        norm = self.norm
        return [] if norm is None else [norm.running_mean, norm.running_var, norm.weight, norm.bias]


class Call(NamedTuple):
    """What a layer does with one batch."""

    pad_first: list[int]  # for a padding mode other than zeros
    x_shape: list[int]
    out_shape: list[int]
    settings: Settings


def plan_call(layer: Any, x: Tensor, output_size: Sequence[int] | None = None) -> Call:
    rank, pads = len(layer.kernel_size), layer._reversed_padding_repeated_twice
    pairs = [(pads[2 * i], pads[2 * i + 1]) for i in reversed(range(rank))]
    spans = [(k - 1) * d + 1 for k, d in zip(layer.kernel_size, layer.dilation, strict=True)]
    sizes, pad_first = list(x.shape[2:]), list(pads) if layer.padding_mode != "zeros" else []
    if pad_first:
        sizes, pairs = [size + sum(pair) for size, pair in zip(sizes, pairs, strict=True)], [(0, 0)] * rank
    axes = list(zip(sizes, pairs, spans, layer.stride, strict=True))
    if layer.transposed:
        extras = layer._output_padding(
            x, output_size, layer.stride, layer.padding, layer.kernel_size, rank, layer.dilation
        )
        outs = [
            (size - 1) * step + span - sum(pair) + extras[i]
            for i, (size, pair, span, step) in enumerate(axes)
        ]
        pairs = [(before, after - extra) for (before, after), extra in zip(pairs, extras, strict=True)]
    else:
        outs = [(size + sum(pair) - span) // step + 1 for size, pair, span, step in axes]
    flat = tuple([pad for pair in pairs for pad in pair])
    settings = Settings(
        tuple(layer.stride),
        flat,
        tuple(layer.dilation),
        layer.groups,
        _is_channels_last(x) or _is_channels_last(layer.weight),
    )
    return Call(
        pad_first, [x.shape[0], x.shape[1], *sizes], [x.shape[0], layer.out_channels, *outs], settings
    )


def _is_channels_last(tensor: Tensor) -> bool:
    """As PyTorch decides a result's format, which it has no channels-last one for in 1-D."""
    return tensor.dim() > 3 and tensor.stride(1) == 1 and not tensor.is_contiguous()


class Converted(nn.Module):
    _fold: Fold | None = None

    def forward(self, input: Tensor, *output_size: Any, **named: Any) -> Tensor:
        fold = self._fold if self._fold is not None and self._fold.is_active() else None
        x = input.unsqueeze(0) if input.dim() == self.weight.dim() - 1 else input
        is_ours = all(
            t.dtype == torch.float32 and t.is_cpu for t in (x, self.weight)
        ) and not torch.is_autocast_enabled("cpu")
        fits = x.dim() == self.weight.dim() and x.shape[1] == self.in_channels
        if not (is_ours and fits):  # PyTorch does it, or raises its usual error
            y = super().forward(input, *output_size, **named)
            return y if fold is None else _unfused(fold, y)
        call = plan_call(self, x, *output_size, **named)
        padded = functional.pad(x, call.pad_first, self.padding_mode) if call.pad_first else x
        operands, ops = (padded, self.weight, self.bias), torch.ops.convsmith
        if fold is None:
            y = ops.convolution.default(
                *operands, call.out_shape, self.transposed, not self.training, *call.settings
            )
        else:
            eps = 0.0 if fold.norm is None else fold.norm.eps
            y = ops.fused.default(
                *operands,
                fold.statistics(),
                eps,
                call.out_shape,
                self.transposed,
                fold.activation,
                *call.settings,
            )
        return y if x is input else y.squeeze(0)

    def train(self, mode: bool = True) -> Any:
        """Fused optimizers and BatchNorm change tensors without raising their versions."""
        if mode != self.training:
            _kernels.forget(list(self.parameters(recurse=False)), kernels=False)
        return super().train(mode)


def _unfused(fold: Fold, y: Tensor) -> Tensor:
    if fold.norm is not None:
        mean, variance, gain, offset = fold.statistics()
        y = functional.batch_norm(y, mean, variance, gain, offset, eps=fold.norm.eps)
    return y if fold.activation is None else getattr(functional, fold.activation)(y)


class Folded(nn.Module):
    """A BatchNorm or an activation whose work the convolution before it may have done."""

    _fold: Fold

    def forward(self, input: Tensor) -> Tensor:
        return input if self._fold.is_active() else super().forward(input)


def _subclasses(mixin: type, bases: Sequence[type]) -> dict[type, type]:
    """They are put in this module under their bases' names, where pickle finds them."""
    made = {base: type(base.__name__, (mixin, base), {"__module__": __name__}) for base in bases}
    globals().update({kind.__name__: kind for kind in made.values()})
    return made


NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
CONVERTED = _subclasses(
    Converted, [nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d]
)
FOLDED = _subclasses(Folded, [*NORMS, *ACTIVATIONS])

"""Tensors to kernels and back, and the packed weights that eval mode keeps."""

import ctypes
import functools
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from convsmith.compiler.kernels import kernel_for_call
from convsmith.compiler.request import make_request
from convsmith.core.layout import Layout
from convsmith.core.problem import Problem
from convsmith.runtime.kernel import BoundKernel, Kernel

_packed: Any = WeakIdKeyDictionary()  # by weight: what it was packed from, and a BoundKernel for each Kernel
_libc = ctypes.CDLL(None)
HUGE_PAGE = 2 << 20
MOST_PACKINGS = 4  # of one weight, when the size of its input keeps changing


class Settings(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # before and after, for each axis
    dilation: tuple[int, ...]
    groups: int
    channels_last: bool


def problem_of(
    direction: str,
    image: Sequence[int],
    w_shape: Sequence[int],
    settings: Settings,
    activation: str | None = None,
) -> Problem:
    """`image` is the shape of the forward convolution's input, channels first."""
    layout = Layout.named("channels_last" if settings.channels_last else "channels_first")
    return Problem(
        layout.shape(image[0], image[1], image[2:]),
        w_shape,
        stride=settings.stride,
        padding=list(zip(settings.padding[::2], settings.padding[1::2], strict=True)),
        dilation=settings.dilation,
        groups=settings.groups,
        direction=direction,
        layout=layout.name,
        activation=activation,
    )


@functools.lru_cache(maxsize=4096)
def _kernel(*description: Any) -> Kernel:
    return kernel_for_call(make_request(problem_of(*description), "host", records=None))


def forget(weights: Sequence[Tensor], *, kernels: bool) -> None:
    for weight in weights:
        _packed.pop(weight, None)
    if kernels:
        _kernel.cache_clear()


def empty_image(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    order = (0, *range(2, len(shape)), 1) if channels_last else tuple(range(len(shape)))
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def convolve(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    norm: Sequence[Tensor | None],
    eps: float,
    shape: Sequence[int],
    settings: Settings,
    transposed: bool,
    activation: str | None,
    keep: bool,
) -> Tensor:
    """`norm` is empty, or a BatchNorm's mean, variance, weight and bias. `keep` keeps the packed weights."""
    direction, image = ("backward_data", tuple(shape)) if transposed else ("forward", tuple(x.shape))
    kernel, out = (
        _kernel(direction, image, tuple(w.shape), settings, activation),
        empty_image(x, shape, settings.channels_last),
    )
    _prefer_huge_pages(out)
    kept = _kept(w, (bias, *norm), eps) if keep else {}
    if kernel not in kept:
        weight, shift = _folded(w, bias, norm, eps, settings.groups, transposed) if norm else (w, bias)
        if len(kept) >= MOST_PACKINGS:
            kept.clear()
        kept[kernel] = kernel.bind(weight.detach().contiguous(), shift)
    kept[kernel](_array(x, settings), out=_array(out, settings))
    return out


def weight_gradient(x: Tensor, dy: Tensor, w_shape: Sequence[int], settings: Settings) -> Tensor:
    kernel: Any = _kernel("backward_weight", tuple(x.shape), tuple(w_shape), settings, None)
    out = x.new_empty(w_shape)
    kernel(_array(x, settings), _array(dy, settings), out=out.numpy())
    return out


def _prefer_huge_pages(fresh: Tensor) -> None:
    """As NumPy does. Faulting a large new result in by small pages can take as long as computing it."""
    if fresh.nbytes >= 2 * HUGE_PAGE:
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(fresh.data_ptr() + skipped), ctypes.c_size_t(fresh.nbytes - skipped)
        _libc.madvise(start, size, mmap.MADV_HUGEPAGE)


def _array(image: Tensor, settings: Settings) -> np.ndarray:
    image = image.detach()
    return (image.movedim(1, -1) if settings.channels_last else image).contiguous().resolve_neg().numpy()


def _kept(w: Tensor, others: Sequence[Tensor | None], eps: float) -> dict[Kernel, BoundKernel]:
    """Tensors made in inference mode have no version."""
    stamp = [eps, *(t is not None and (t.data_ptr(), t.is_inference() or t._version) for t in (w, *others))]
    known = _packed.get(w)
    if known is None or known[0] != stamp:
        known = _packed[w] = stamp, {}
    return known[1]


@torch.no_grad()
def _folded(
    w: Tensor, bias: Tensor | None, norm: Sequence[Any], eps: float, groups: int, transposed: bool
) -> tuple[Tensor, Tensor]:
    mean, variance, gain, offset = norm
    scale = (variance + eps).rsqrt() * (1 if gain is None else gain)
    shift = ((0 if bias is None else bias) - mean) * scale + (0 if offset is None else offset)
    by_weight = scale.view(groups, 1, -1, 1) if transposed else scale.view(groups, -1, 1, 1)
    return (w.reshape(groups, len(w) // groups, w.shape[1], -1) * by_weight).reshape(w.shape), shift

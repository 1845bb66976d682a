"""Convolution and its gradients in float64 NumPy, one tap at a time. Every kernel is checked against this."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from convsmith.core.layout import Layout
from convsmith.core.problem import Problem, is_quantized, result_channels
from convsmith.core.quant import Quant

Slices = tuple[slice, ...]


def sums(problem: Problem, first: np.ndarray, second: np.ndarray, quant: Quant | None = None) -> np.ndarray:
    """The result before bias, residual and activation. Integer sums are exact in float64."""
    quant, groups = quant or Quant(), problem.groups
    outputs, inputs, *kernel = problem.w_shape
    sizes, out = ([getattr(axis, key) for axis in problem._axes] for key in ("size", "out"))
    if problem.direction == "backward_weight":
        x, dy = _grouped(problem, first, inputs * groups), _grouped(problem, second, outputs)
        dw: Any = np.zeros((groups, outputs // groups, inputs, *kernel))
        for tap, read, written in _taps(problem):
            dw[(..., *tap)] = _rows(dy[written]).swapaxes(1, 2) @ _rows(x[read])
        return dw.reshape(problem.w_shape)

    backward = problem.direction == "backward_data"
    source = _grouped(problem, first, outputs if backward else inputs * groups) - np.ravel(quant.x_zero_point)
    w = second.astype("float64") - np.reshape(quant.w_zero_point, (-1,) + (1,) * (second.ndim - 1))
    w = w.reshape(groups, outputs // groups, inputs, *kernel)
    w = w if backward else w.swapaxes(1, 2)
    result = np.zeros((groups, problem.batch, *(sizes if backward else out), w.shape[2]))
    for tap, read, written in _taps(problem):
        read, written = (written, read) if backward else (read, written)
        matrices = np.ascontiguousarray(w[(..., *tap)])
        multiply = np.multiply if matrices.shape[1] == 1 else np.matmul
        result[written] += multiply(_rows(source[read]), matrices).reshape(result[written].shape)
    return to_layout(problem, np.moveaxis(result, 0, -2).reshape(*result.shape[1:-1], groups * w.shape[2]))


def add_bias(problem: Problem, values: np.ndarray, bias: np.ndarray) -> np.ndarray:
    return to_layout(problem, from_layout(problem, values, result_channels(problem)) + bias)


def activate(problem: Problem, x: np.ndarray) -> np.ndarray:
    if problem.activation is None:
        return x
    x = from_layout(problem, x, result_channels(problem))
    with np.errstate(over="ignore"):
        activated = {
            "relu": lambda: np.maximum(x, 0),
            "relu6": lambda: np.clip(x, 0, 6),
            "leaky_relu": lambda: np.where(x < 0, 0.01 * x, x),
            "hardswish": lambda: x * np.clip(x + 3, 0, 6) / 6,
            "sigmoid": lambda: 1 / (1 + np.exp(-x)),
            "silu": lambda: x / (1 + np.exp(-x)),
            "gelu": lambda: x * np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2,
        }[problem.activation]()
    return to_layout(problem, activated)


def requantize(problem: Problem, totals: np.ndarray, quant: Quant, nudge: float = 1.0) -> np.ndarray:
    """Integer sums to 8 bits. `nudge` scales the real value, to find the results that lie at a tie."""
    assert is_quantized(problem)
    x_scale, w_scale, y_scale = (
        np.ravel(scale).astype("float32").astype("float64")
        for scale in (quant.x_scale, quant.w_scale, quant.y_scale)
    )
    real = from_layout(problem, totals, result_channels(problem)) * x_scale * w_scale * nudge
    if problem.activation:
        real = np.clip(real, 0, 6 if problem.activation == "relu6" else None)
    limits = np.iinfo(problem.out_dtype)
    return to_layout(problem, np.clip(np.rint(real / y_scale) + quant.y_zero_point, limits.min, limits.max))


def from_layout(problem: Problem, array: np.ndarray, channels: int) -> np.ndarray:
    """To channels-last."""
    layout = Layout.named(problem.layout)
    if not layout.block:
        return np.moveaxis(array, 1, -1) if layout.channels_first else array
    blocks = np.moveaxis(array, 1, -2)
    return blocks.reshape(*blocks.shape[:-2], blocks.shape[-2] * layout.block)[..., :channels]


def to_layout(problem: Problem, array: np.ndarray) -> np.ndarray:
    """From channels-last."""
    layout = Layout.named(problem.layout)
    if not layout.block:
        return np.moveaxis(array, -1, 1) if layout.channels_first else array
    padded = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % layout.block)])
    return np.moveaxis(
        padded.reshape(*array.shape[:-1], padded.shape[-1] // layout.block, layout.block), -2, 1
    )


def _grouped(problem: Problem, array: np.ndarray, channels: int) -> np.ndarray:
    """As (group, image, *position, channel)."""
    last = from_layout(problem, array, channels)
    split = last.reshape(*last.shape[:-1], problem.groups, channels // problem.groups)
    return np.ascontiguousarray(np.moveaxis(split, -2, 0), "float64")


def _rows(grouped: np.ndarray) -> np.ndarray:
    return grouped.reshape(len(grouped), math.prod(grouped.shape[1:-1]), grouped.shape[-1])


def _taps(problem: Problem) -> Iterator[tuple[tuple[int, ...], Slices, Slices]]:
    """Each tap's index in w, the inputs that it meets, and the outputs at which it meets them."""
    kernel = problem.w_shape[2:]
    for tap in np.ndindex(*kernel):
        read, written = [slice(None)] * 2, [slice(None)] * 2
        for axis, step in zip(problem._axes, tap, strict=True):
            shift = step * axis.dilation - axis.before
            first = max(0, -(shift // axis.stride))
            last = min(axis.out - 1, (axis.size - 1 - shift) // axis.stride)
            if last < first:
                break
            written.append(slice(first, last + 1))
            read.append(slice(first * axis.stride + shift, last * axis.stride + shift + 1, axis.stride))
        else:
            stored = tuple(size - 1 - i for size, i in zip(kernel, tap, strict=True)) if problem.flip else tap
            yield stored, tuple(read), tuple(written)

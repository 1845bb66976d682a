"""Translates ATen's operators, mostly by way of their ONNX equivalents.

A translation takes the operator's own arguments, with our tensors for PyTorch's. It raises `UnsupportedError`
for a form that stays with PyTorch.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from convsmith.core.errors import UnsupportedError
from convsmith.core.sizes import MOST, are_equal, is_dynamic
from convsmith.graph import activations, gather, normalization, views
from convsmith.graph.attention import scaled_dot_product
from convsmith.graph.elementwise import apply, cast, clip, where
from convsmith.graph.matmul import matmul
from convsmith.graph.operation import Run
from convsmith.graph.pad import pad
from convsmith.graph.scan import scan
from convsmith.graph.structure import Tensor, constant, one, whole_numbers
from convsmith.sources.onnx import arithmetic, products, resize, shapes, statistics  # noqa: F401 (they register)
from convsmith.sources.onnx.call import TRANSLATIONS, Call

from . import _operators  # noqa: F401 (it registers them)
from ._tracing import TYPE_NAMES

OPSET = 21
MOST_NEAREST = 32  # above some factors, PyTorch's rounding picks another neighbour


def onnx(operator: str, *inputs: Any, outputs: int = 1, **options: Any) -> Any:
    tensors = [whole_numbers(each) if isinstance(each, list | tuple) else each for each in inputs]
    return TRANSLATIONS[operator](Call(operator, tensors, options, outputs, OPSET))


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedError("PyTorch keeps this form")


def _each(values: Any, rank: int) -> list[Any]:
    values = list(values) if isinstance(values, list | tuple) else [values]
    return values * rank if len(values) == 1 else values


def _convolution(
    x: Tensor,
    w: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Any:
    _require(not is_dynamic(*stride, *padding, *dilation, *extra, groups))
    strides, pads, gaps, extras = (_each(each, x.rank - 2) for each in (stride, padding, dilation, extra))
    options: dict[str, Any] = {
        "strides": strides,
        "pads": pads * 2,
        "dilations": gaps,
        "output_padding": extras,
    }
    return onnx("ConvTranspose" if transposed else "Conv", x, w, bias, group=groups, **options)


def _arithmetic(operator: str) -> Callable[..., Any]:
    def translate(a: Any, b: Any, alpha: Any = 1) -> Any:
        _require(alpha == 1 and all(each.dtype == "float32" for each in (a, b) if isinstance(each, Tensor)))
        return apply(operator, a, b)

    return translate


def _clamp(x: Tensor, least: Any = None, most: Any = None) -> Tensor:
    return clip(x, -math.inf if least is None else least, math.inf if most is None else most)


def _instance_norm(x: Tensor, gain: Any, shift: Any, training: bool, momentum: float, eps: float) -> Any:
    """PyTorch makes it a batch normalization of one image."""
    _require(training and x.shape[0] == 1)
    return [normalization.group_norm(x, int(x.shape[1]), gain, shift, eps)]


def _layer_norm(x: Tensor, shape: Sequence[int], gain: Any, shift: Any, eps: float) -> Any:
    return normalization.layer_norm(x, range(x.rank - len(shape), x.rank), gain, shift, eps)[:1]


def _attention(
    q: Tensor, k: Tensor, v: Tensor, dropout: float, is_causal: bool, mask: Any, scale: Any
) -> Any:
    _require(not dropout)
    return [scaled_dot_product(q, k, v, mask, scale, 0 if is_causal else None)]


def _added_product(c: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return product if beta == 0 else product + (c if beta == 1 else c * beta)


def _converted(x: Tensor, dtype: Any, *_: Any) -> Tensor:
    _require(dtype is None or dtype in TYPE_NAMES)
    return cast(x, TYPE_NAMES.get(dtype, x.dtype))


def _embedding(table: Tensor, indices: Tensor, *rest: Any) -> Tensor:
    """PyTorch counts no index from the end, so a negative one is made too large."""
    size = table.shape[0]
    return gather.take(
        table, gather.in_range(where(apply("less", indices, 0), size, indices), size, rest[-1]), 0
    )


def _pool(operator: str, rank: int, x: Tensor, kernel: Any, stride: Any, padding: Any, **options: Any) -> Any:
    _require(x.rank == rank + 2)
    window: dict[str, Any] = {"kernel_shape": _each(kernel, rank), "strides": _each(stride or kernel, rank)}
    return onnx(operator, x, pads=_each(padding, rank) * 2, **window, **options)


def _max_pool(
    rank: int, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    return [
        _pool(
            "MaxPool", rank, x, kernel, stride, padding, dilations=_each(dilation, rank), ceil_mode=ceil_mode
        )
    ]


def _average_pool(
    rank: int, x: Tensor, kernel: Any, stride: Any, padding: Any, ceil: bool, pads: bool, by: Any
) -> Any:
    _require(by is None)
    return _pool("AveragePool", rank, x, kernel, stride, padding, ceil_mode=ceil, count_include_pad=pads)


def _adaptive_pool(x: Tensor, sizes: Sequence[int]) -> Any:
    pairs = [(int(size), out) for size, out in zip(x.shape[-len(sizes) :], sizes, strict=True)]
    _require(all(size % out == 0 for size, out in pairs))
    return _pool("AveragePool", len(sizes), x, [size // out for size, out in pairs], None, 0)


def _reduction(operator: str) -> Callable[..., Any]:
    return lambda x, axes, keepdim, dtype=None: onnx(operator, x, axes or None, keepdims=keepdim)


def _vector_norm(x: Tensor, order: float, axes: Any, keepdim: bool, dtype: Any) -> Any:
    _require(order in (1, 2))
    return _reduction(f"ReduceL{int(order)}")(x, axes, keepdim)


def _pad(mode: str, x: Tensor, pads: Sequence[Any], value: Any = 0) -> Any:
    _require(mode == "constant" or all(pad >= 0 for pad in pads))
    pairs = [*[(0, 0)] * (x.rank - len(pads) // 2), *list(zip(pads[::2], pads[1::2], strict=True))[::-1]]
    return pad(x, pairs, mode, constant(value, x.dtype))


def _interpolate(x: Tensor, size: Any, scales: Any, mode: str, align_corners: bool | None) -> Any:
    if mode == "nearest":
        factors = scales or [
            out // own if out % own == 0 else 0 for own, out in zip(x.shape[2:], size, strict=True)
        ]
        _require(all(int(factor) == factor and 1 <= factor <= MOST_NEAREST for factor in factors))
        return views.repeated(x, [1, 1, *map(int, factors)], each_element=True)
    # PyTorch copies along an axis whose length stays.
    _require(mode.endswith("linear") and all(float(np.float32(each)) == each for each in scales or ()))
    scales = scales and [
        1 if are_equal(size * Fraction(by).numerator // Fraction(by).denominator, size) else by
        for size, by in zip(x.shape[2:], scales, strict=True)
    ]
    wanted = [constant([1, 1, *scales], "float32")] if scales else [None, [*x.shape[:2], *size]]
    coordinates = "align_corners" if align_corners else "half_pixel"
    return onnx("Resize", x, None, *wanted, mode="linear", coordinate_transformation_mode=coordinates)


def _reshape(x: Tensor, shape: Sequence[Any]) -> Any:
    return onnx("Reshape", x, shape, allowzero=1)


def _select(x: Tensor, axis: int, index: Any) -> Tensor:
    axis, place = axis % x.rank, index if index >= 0 else index + x.shape[axis]
    _require(0 <= place < x.shape[axis])
    return views.squeeze(views.sliced(x, axis, Run(place, 1)), [axis])


def _swapped(x: Tensor, a: int = 0, b: int = -1) -> Tensor:
    order = list(range(x.rank))
    order[a], order[b] = order[b], order[a]
    return views.transpose(x, order)


def _slice(x: Tensor, axis: int, start: Any, end: Any, step: int) -> Any:
    return onnx("Slice", x, [0 if start is None else start], [MOST if end is None else end], [axis], [step])


def _split(x: Tensor, sizes: Any, axis: int) -> Any:
    if not isinstance(sizes, list):
        whole = int(x.shape[axis])
        sizes = [b - a for a, b in itertools.pairwise([*range(0, whole, sizes), whole])]
    return onnx("Split", x, sizes, outputs=len(sizes), axis=axis)


def _expand(x: Tensor, shape: Sequence[Any], implicit: bool) -> Any:
    return onnx("Expand", x, [1 if size == -1 else size for size in shape])


def _elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    _require(input_scale == 1)
    return onnx("Elu", x, alpha=float(alpha)) * float(scale)


def _pixel_shuffle(x: Tensor, factor: int) -> Any:
    _require(x.rank == 4)
    return onnx("DepthToSpace", x, blocksize=factor, mode="CRD")


_UNARY = "Abs Cos Erf Exp HardSwish Log Mish Neg Reciprocal Relu Sigmoid Sin Sqrt Tanh"
_BY_NAME: dict[str, Callable[..., Any]] = {
    **{f"{name.lower()}.default": functools.partial(onnx, name) for name in _UNARY.split()},
    **{f"{n}.{form}": _arithmetic(n) for n in ("add", "sub", "mul", "div") for form in ("Tensor", "Scalar")},
    **{f"max_pool{n}d_with_indices.default": functools.partial(_max_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d.default": functools.partial(_average_pool, n) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d.default": _adaptive_pool for n in (2, 3)},
    **{f"reflection_pad{n}d.default": functools.partial(_pad, "reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d.default": functools.partial(_pad, "edge") for n in (1, 2, 3)},
    "constant_pad_nd.default": functools.partial(_pad, "constant"),
    "convolution.default": _convolution,
    "mm.default": matmul,
    "bmm.default": matmul,
    "addmm.default": _added_product,
    "baddbmm.default": _added_product,
    "_scaled_dot_product_flash_attention_for_cpu.default": _attention,
    "_safe_softmax.default": lambda x, axis, dtype: one(
        normalization.Softmax((axis % x.rank,), "zero_if_masked"), x
    ),
    "_log_softmax.default": lambda x, axis, half_to_float: onnx("LogSoftmax", x, axis=axis),
    "where.self": where,
    "masked_fill.Scalar": lambda x, mask, value: where(mask, value, x),
    "_to_copy.default": _converted,
    "embedding.default": _embedding,
    "cumsum.default": lambda x, axis, dtype: scan("add", x, axis % x.rank),
    "rsub.Scalar": lambda x, y, alpha: _arithmetic("sub")(y, x, alpha),
    "maximum.default": functools.partial(onnx, "Max"),
    "minimum.default": functools.partial(onnx, "Min"),
    "pow.Tensor_Scalar": lambda x, power: onnx("Pow", x, constant(float(power))),
    "rsqrt.default": lambda x: onnx("Reciprocal", onnx("Sqrt", x)),
    "clamp.default": _clamp,
    "clamp_min.default": _clamp,
    "hardtanh.default": _clamp,
    "hardsigmoid.default": lambda x: onnx("HardSigmoid", x, alpha=1 / 6),
    "leaky_relu.default": lambda x, slope: onnx("LeakyRelu", x, alpha=float(slope)),
    "_prelu_kernel.default": functools.partial(onnx, "PRelu"),
    "elu.default": _elu,
    "gelu.default": lambda x, approximate: onnx("Gelu", x, approximate=approximate),
    "silu.default": activations.BY_NAME["silu"],
    "_softmax.default": lambda x, axis, half_to_float: onnx("Softmax", x, axis=axis),
    "_native_batch_norm_legit_no_training.default": lambda x, gain, shift, mean, variance, momentum, eps: [
        normalization.batch_norm(x, gain, shift, mean, variance, eps)
    ],
    "_native_batch_norm_legit.no_stats": _instance_norm,
    "native_group_norm.default": lambda x, gain, shift, *sizes: [
        normalization.group_norm(x, sizes[3], gain, shift, sizes[4])
    ],
    "native_layer_norm.default": _layer_norm,
    "mean.dim": _reduction("ReduceMean"),
    "sum.dim_IntList": _reduction("ReduceSum"),
    "amax.default": _reduction("ReduceMax"),
    "linalg_vector_norm.default": _vector_norm,
    "cat.default": lambda parts, axis: onnx("Concat", *parts, axis=axis),
    "clone.default": lambda x, memory_format: x,
    "pixel_shuffle.default": _pixel_shuffle,
    "alias.default": lambda x: x,
    "as_strided.default": lambda x, shape, strides, offset: x,  # the reader lets no other form through
    "detach.default": lambda x: x,
    "view.default": _reshape,
    "_unsafe_view.default": _reshape,
    "permute.default": lambda x, order: onnx("Transpose", x, perm=order),
    "transpose.int": _swapped,
    "t.default": _swapped,
    "unsqueeze.default": lambda x, axis: onnx("Unsqueeze", x, [axis]),
    **dict.fromkeys(
        ("squeeze.dim", "squeeze.dims"), lambda x, axes: views.squeeze(x, [a % x.rank for a in axes])
    ),
    "expand.default": _expand,
    "slice.Tensor": _slice,
    "select.int": _select,
    "split.Tensor": _split,
    "split_with_sizes.default": _split,
}
BY_OPERATOR = {functools.reduce(getattr, name.split("."), torch.ops.aten): f for name, f in _BY_NAME.items()}
BY_OPERATOR[torch.ops.convsmith.interpolate.default] = _interpolate
INDEXING = (torch.ops.aten.embedding.default,)  # they take one more argument, a list for their faults

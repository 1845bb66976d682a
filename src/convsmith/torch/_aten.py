"""ATen's operators as nodes of our graph, mostly by way of their ONNX equivalents.

A translation takes the operator's own arguments, with nodes for tensors. It raises UnsupportedError for a
form that stays with PyTorch.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from convsmith.core import graph
from convsmith.core.errors import UnsupportedError
from convsmith.core.graph import Node
from convsmith.core.sizes import MOST, is_open
from convsmith.sources.onnx import arithmetic, products, resize, shapes, statistics  # noqa: F401 (they register)
from convsmith.sources.onnx.call import TRANSLATIONS, Call
from convsmith.sources.onnx.integers import whole_numbers

from . import _operators  # noqa: F401 (it registers them)

OPSET = 21
MOST_NEAREST = 32  # above some factors, PyTorch's rounding picks another neighbour


def onnx(operator: str, *inputs: Any, outputs: int = 1, **options: Any) -> Any:
    nodes = [whole_numbers(each) if isinstance(each, list | tuple) else each for each in inputs]
    return TRANSLATIONS[operator](Call(operator, nodes, options, outputs, OPSET))


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedError("PyTorch keeps this form")


def _each(values: Any, rank: int) -> list[Any]:
    values = list(values) if isinstance(values, list | tuple) else [values]
    return values * rank if len(values) == 1 else values


def _convolution(
    x: Node,
    w: Node,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Any:
    _require(not is_open(*stride, *padding, *dilation, *extra, groups))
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
        _require(alpha == 1)
        if isinstance(a, Node) and isinstance(b, Node):
            return onnx(operator, a, b)
        return graph.apply(
            operator.lower(), *(each if isinstance(each, Node) else float(each) for each in (a, b))
        )

    return translate


def _clamp(x: Node, least: Any = None, most: Any = None) -> Node:
    return arithmetic.clip(
        x, -math.inf if least is None else float(least), math.inf if most is None else float(most)
    )


def _or_filled(node: Node | None, value: float, shape: Sequence[int]) -> Node:
    return node or graph.constant(np.full(shape, value, "float32"))


def _batch_norm(
    x: Node, gain: Any, shift: Any, mean: Node, variance: Node, momentum: float, eps: float
) -> Any:
    affine = _or_filled(gain, 1, mean.shape), _or_filled(shift, 0, mean.shape)
    return [onnx("BatchNormalization", x, *affine, mean, variance, epsilon=float(eps))]


def _group_norm(x: Node, gain: Any, shift: Any, groups: int, eps: float) -> Any:
    affine = _or_filled(gain, 1, x.shape[1:2]), _or_filled(shift, 0, x.shape[1:2])
    return [onnx("GroupNormalization", x, *affine, num_groups=groups, epsilon=float(eps))]


def _instance_norm(x: Node, gain: Any, shift: Any, training: bool, momentum: float, eps: float) -> Any:
    """PyTorch makes it a batch normalization of one image."""
    _require(training and x.shape[0] == 1)
    return _group_norm(x, gain, shift, x.shape[1], eps)


def _layer_norm(x: Node, shape: Sequence[int], gain: Any, shift: Any, eps: float) -> Any:
    return onnx(
        "LayerNormalization", x, _or_filled(gain, 1, ()), shift, axis=-len(shape), epsilon=float(eps)
    )[:1]


def _pool(operator: str, rank: int, x: Node, kernel: Any, stride: Any, padding: Any, **options: Any) -> Any:
    _require(x.rank == rank + 2)
    window: dict[str, Any] = {"kernel_shape": _each(kernel, rank), "strides": _each(stride or kernel, rank)}
    return onnx(operator, x, pads=_each(padding, rank) * 2, **window, **options)


def _max_pool(
    rank: int, x: Node, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Any:
    return [
        _pool(
            "MaxPool", rank, x, kernel, stride, padding, dilations=_each(dilation, rank), ceil_mode=ceil_mode
        )
    ]


def _average_pool(
    rank: int, x: Node, kernel: Any, stride: Any, padding: Any, ceil: bool, pads: bool, by: Any
) -> Any:
    _require(by is None)
    return _pool("AveragePool", rank, x, kernel, stride, padding, ceil_mode=ceil, count_include_pad=pads)


def _adaptive_pool(x: Node, sizes: Sequence[int]) -> Any:
    pairs = [(int(size), out) for size, out in zip(x.shape[-len(sizes) :], sizes, strict=True)]
    _require(all(size % out == 0 for size, out in pairs))
    return _pool("AveragePool", len(sizes), x, [size // out for size, out in pairs], None, 0)


def _reduction(operator: str) -> Callable[..., Any]:
    return lambda x, axes, keepdim, dtype=None: onnx(operator, x, axes or None, keepdims=keepdim)


def _vector_norm(x: Node, order: float, axes: Any, keepdim: bool, dtype: Any) -> Any:
    _require(order in (1, 2))
    return _reduction(f"ReduceL{int(order)}")(x, axes, keepdim)


def _pad(mode: str, x: Node, pads: Sequence[Any], value: Any = 0) -> Any:
    _require(mode == "constant" or all(pad >= 0 for pad in pads))
    axes = [-1 - i for i in range(len(pads) // 2)]
    return onnx(
        "Pad",
        x,
        [*pads[::2], *pads[1::2]],
        graph.constant(np.array(float(value), "float32")),
        axes,
        mode=mode,
    )


def _interpolate(x: Node, size: Any, scales: Any, mode: str, align_corners: bool | None) -> Any:
    if mode == "nearest":
        factors = scales or [
            out // own if out % own == 0 else 0 for own, out in zip(x.shape[2:], size, strict=True)
        ]
        _require(all(int(factor) == factor and 1 <= factor <= MOST_NEAREST for factor in factors))
        return shapes.repeated(x, [1, 1, *map(int, factors)], each_element=True)
    _require(mode.endswith("linear") and all(float(np.float32(each)) == each for each in scales or ()))
    wanted = (
        [graph.constant(np.array([1, 1, *scales], "float32"))] if scales else [None, [*x.shape[:2], *size]]
    )
    coordinates = "align_corners" if align_corners else "half_pixel"
    return onnx("Resize", x, None, *wanted, mode="linear", coordinate_transformation_mode=coordinates)


def _reshape(x: Node, shape: Sequence[Any]) -> Any:
    return onnx("Reshape", x, shape, allowzero=1)


def _swapped(x: Node, a: int = 0, b: int = -1) -> Node:
    order = list(range(x.rank))
    order[a], order[b] = order[b], order[a]
    return graph.transpose(x, order)


def _slice(x: Node, axis: int, start: Any, end: Any, step: int) -> Any:
    return onnx("Slice", x, [0 if start is None else start], [MOST if end is None else end], [axis], [step])


def _split(x: Node, sizes: Any, axis: int) -> Any:
    if not isinstance(sizes, list):
        whole = int(x.shape[axis])
        sizes = [b - a for a, b in itertools.pairwise([*range(0, whole, sizes), whole])]
    return onnx("Split", x, sizes, outputs=len(sizes), axis=axis)


def _squeeze(x: Node, axes: Any) -> Node:
    dropped = [axis % x.rank for axis in _each(axes, 1) if x.shape[axis] == 1]
    return graph.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def _expand(x: Node, shape: Sequence[Any], implicit: bool) -> Any:
    return onnx("Expand", x, [1 if size == -1 else size for size in shape])


def _elu(x: Node, alpha: float, scale: float, input_scale: float) -> Any:
    _require(input_scale == 1)
    return onnx("Elu", x, alpha=float(alpha)) * float(scale)


def _pixel_shuffle(x: Node, factor: int) -> Any:
    _require(x.rank == 4)
    return onnx("DepthToSpace", x, blocksize=factor, mode="CRD")


_UNARY = "Abs Erf Exp HardSwish Mish Neg Reciprocal Relu Sigmoid Sqrt Tanh"
_BY_NAME: dict[str, Callable[..., Any]] = {
    **{f"{name.lower()}.default": functools.partial(onnx, name) for name in _UNARY.split()},
    **{
        f"{n.lower()}.{form}": _arithmetic(n)
        for n in ("Add", "Sub", "Mul", "Div")
        for form in ("Tensor", "Scalar")
    },
    **{f"max_pool{n}d_with_indices.default": functools.partial(_max_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d.default": functools.partial(_average_pool, n) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d.default": _adaptive_pool for n in (2, 3)},
    **{f"reflection_pad{n}d.default": functools.partial(_pad, "reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d.default": functools.partial(_pad, "edge") for n in (1, 2, 3)},
    "constant_pad_nd.default": functools.partial(_pad, "constant"),
    "convolution.default": _convolution,
    "mm.default": functools.partial(onnx, "MatMul"),
    "addmm.default": lambda c, a, b, beta, alpha: onnx("Gemm", a, b, c, alpha=float(alpha), beta=float(beta)),
    "rsub.Scalar": lambda x, y, alpha: _arithmetic("Sub")(y, x, alpha),
    "maximum.default": functools.partial(onnx, "Max"),
    "minimum.default": functools.partial(onnx, "Min"),
    "pow.Tensor_Scalar": lambda x, power: onnx("Pow", x, graph.constant(np.array(float(power)))),
    "rsqrt.default": lambda x: onnx("Reciprocal", onnx("Sqrt", x)),
    "clamp.default": _clamp,
    "clamp_min.default": _clamp,
    "hardtanh.default": _clamp,
    "hardsigmoid.default": lambda x: onnx("HardSigmoid", x, alpha=1 / 6),
    "leaky_relu.default": lambda x, slope: onnx("LeakyRelu", x, alpha=float(slope)),
    "_prelu_kernel.default": functools.partial(onnx, "PRelu"),
    "elu.default": _elu,
    "gelu.default": lambda x, approximate: onnx("Gelu", x, approximate=approximate),
    "silu.default": functools.partial(graph.apply, "silu"),
    "_softmax.default": lambda x, axis, half_to_float: onnx("Softmax", x, axis=axis),
    "_native_batch_norm_legit_no_training.default": _batch_norm,
    "_native_batch_norm_legit.no_stats": _instance_norm,
    "native_group_norm.default": lambda x, gain, shift, *sizes: _group_norm(x, gain, shift, *sizes[3:]),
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
    "squeeze.dim": _squeeze,
    "squeeze.dims": _squeeze,
    "expand.default": _expand,
    "slice.Tensor": _slice,
    "select.int": lambda x, axis, index: onnx("Gather", x, graph.constant(np.array(int(index))), axis=axis),
    "split.Tensor": _split,
    "split_with_sizes.default": _split,
}
BY_OPERATOR = {functools.reduce(getattr, name.split("."), torch.ops.aten): f for name, f in _BY_NAME.items()}
BY_OPERATOR[torch.ops.convsmith.interpolate.default] = _interpolate

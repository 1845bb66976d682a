"""Convolutions, and matrix products with constant weights, which are pointwise ones."""

import math
from typing import Any

import numpy as np

from convsmith.core import graph
from convsmith.core.elements import BYTE_TYPES
from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.graph import Node

from . import windows
from .arithmetic import dequantize, quantize
from .call import Call, translates

_ONE = np.array(1, "float32")


@translates("Conv", "ConvTranspose")
def _convolution(call: Call) -> Node:
    return _convolved(call.real(), call[1], call.given(2), call.options, call.operator == "ConvTranspose")


@translates("Gemm")
def _gemm(call: Call) -> Node:
    a, c, alpha, beta = (
        call.real(),
        call.given(2),
        call.options.get("alpha", 1.0),
        call.options.get("beta", 1.0),
    )
    if a.rank != 2 or call[1].rank != 2:
        raise UnsupportedError("its factors are not matrices")
    a = graph.transpose(a, (1, 0)) if call.options.get("transA") else a
    b = call[1] if call.options.get("transB") else _rearranged(call[1], np.transpose)
    if c and c.kind == "constant" and c.shape == b.shape[:1] and alpha == beta == 1:
        return _multiplied(a, b, c)
    product = _multiplied(a, b) if alpha == 1 else _multiplied(a, b) * np.array(alpha, "float32")
    return product if c is None or beta == 0 else product + (c if beta == 1 else c * beta)


@translates("MatMul")
def _matmul(call: Call) -> Node:
    return _multiplied(call.real(), _matrix(call[1]))


@translates("QLinearConv", "QLinearMatMul")
def _quantized(call: Call) -> Node:
    is_conv = call.operator == "QLinearConv"
    x, w = _real(call, 0, 1, 2, None), _real(call, 3, 4, 5, 0 if is_conv else -1)
    bias = call.given(8) and dequantize(call[8], call.value(1).ravel() * call.value(4).ravel(), np.array(0))
    result = _convolved(x, w, bias, call.options) if is_conv else _multiplied(x, _matrix(w))
    return quantize(result, call.value(6).reshape(()), call.value(7).reshape(()))


@translates("ConvInteger", "MatMulInteger")
def _integer(call: Call) -> Node:
    is_conv = call.operator == "ConvInteger"
    x, w = _real(call, 0, None, 2, None), _real(call, 1, None, 3, 0 if is_conv else -1)
    return (
        _convolved(x, w, None, call.options, dtype="int32")
        if is_conv
        else _multiplied(x, _matrix(w), dtype="int32")
    )


def _real(call: Call, place: int, scale: int | None, zero_point: int, axis: int | None) -> Node:
    """The real numbers that an operand stands for; `axis` may have a scale and zero point for each index."""
    codes = call[place]
    parameters = (
        _ONE if scale is None else call.value(scale),
        call.value(zero_point, usual=np.zeros((), codes.dtype)),
    )
    if parameters[0].dtype != "float32" or (axis is None and max(each.size for each in parameters) > 1):
        raise UnsupportedError("its input has several scales or zero points, or they are not float32")
    shape = [-1 if axis is not None and i == axis % codes.rank else 1 for i in range(codes.rank)]
    return dequantize(codes, *(each.reshape(shape) for each in parameters))


def _convolved(
    x: Node,
    w: Node,
    bias: Node | None,
    options: dict[str, Any],
    is_transposed: bool = False,
    dtype: str = "float32",
) -> Node:
    """With a `dtype` of int32, the operands' scales are 1, and the result is the exact sum."""
    _require_constant(w)
    problem = windows.convolution(x.shape, w.shape, options, is_transposed, layout="channels_first")
    sizes, outs, _ = zip(*(axis.live for axis in problem._axes), strict=True)
    ends = (*problem.x_shape[:2], *sizes), (*problem.y_shape[:2], *outs)
    given, result = ends[::-1] if is_transposed else ends
    if given != x.shape or (bias and bias.shape != result[1:2]):
        raise ArgumentError(
            f"its input of shape {x.shape} doesn't fit weights of shape {w.shape}, or its bias"
        )
    if dtype == "int32" and (x.kind != "dequantize" or w["codes"][0].dtype.name not in BYTE_TYPES):
        raise UnsupportedError("its input is a constant, or its weights are not 8-bit")
    known = bias if bias and bias.kind == "constant" else graph.constant(np.zeros(result[1], "float32"))
    node = Node("conv", (x,), result, dtype, {"problem": problem, "weights": w, "bias": known})
    return (
        node
        if bias is None or bias is known
        else node + graph.reshape(bias, (result[1], *[1] * (x.rank - 2)))
    )


def _multiplied(x: Node, w: Node, bias: Node | None = None, dtype: str = "float32") -> Node:
    """`w` is outputs by inputs. x's last axis becomes the channels, and those before it the positions."""
    rows = x if 3 <= x.rank <= 5 else graph.reshape(x, (1, math.prod(x.shape[:-1]), x.shape[-1]))
    order = (0, rows.rank - 1, *range(1, rows.rank - 1))
    filters = _rearranged(w, lambda array: array.reshape(*array.shape, *[1] * (rows.rank - 2)))
    image = graph.transpose(rows, order)
    if (
        x.kind == "dequantize" and x["scale"].size == 1 and dtype == "int32"
    ):  # the sum needs the codes themselves
        codes = graph.transpose(graph.reshape(x.inputs[0], rows.shape), order)
        image = dequantize(codes, x["scale"].reshape(()), x["zero_point"].reshape(()))
    product = graph.transpose(_convolved(image, filters, bias, {}, dtype=dtype), graph.inverse(order))
    return graph.reshape(product, (*x.shape[:-1], w.shape[0]))


def _matrix(w: Node) -> Node:
    if w.rank != 2:
        raise UnsupportedError("its second input is not one matrix")
    return _rearranged(w, np.transpose)


def _rearranged(w: Node, move: Any) -> Node:
    """Constant weights, and their codes, after a change of shape."""
    _require_constant(w)
    moved = graph.constant(move(w["value"]))
    return moved.changed((), codes=tuple(map(move, w["codes"]))) if "codes" in w.attributes else moved


def _require_constant(w: Node) -> None:
    if w.kind != "constant" or w.dtype != "float32":
        raise UnsupportedError("its weights are not float32 constants")

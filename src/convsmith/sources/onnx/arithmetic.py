"""Broadcast arithmetic, activations and quantization."""

import functools
import math
from typing import Any

import numpy as np

from convsmith.core.elements import BYTE_TYPES, QUANTIZED_TYPES
from convsmith.core.errors import UnsupportedError
from convsmith.core.graph import Node, Operand, apply, constant, converted

from .call import Call, translates

_PLAIN = ("Abs", "Erf", "Exp", "Sigmoid", "Softplus", "Sqrt", "Tanh")
_FOLDS = {"Add": "add", "Sum": "add", "Mean": "add", "Sub": "sub", "Mul": "mul", "Div": "div"}
_FOLDS |= {"Max": "max", "Min": "min", "PRelu": "prelu"}


def clip(x: Node, least: Operand, most: Operand) -> Node:
    for operator, bound, none in (("at_least", least, -math.inf), ("at_most", most, math.inf)):
        x = x if isinstance(bound, float) and bound == none else apply(operator, x, bound)
    return x


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "none":
        return apply("gelu", x)
    return x * apply("sigmoid", x * (x * x * (0.044715 * math.sqrt(8 / math.pi)) + math.sqrt(8 / math.pi)))


def _elu(x: Node, alpha: float = 1.0, width: float = 1.0) -> Node:
    return apply("if_above", x, 0.0, x, (apply("exp", x if width == 1 else x / width) - 1.0) * alpha)


_ACTIVATIONS: dict[str, Any] = {  # their keywords are ONNX's attributes
    "Relu": lambda x: clip(x, 0.0, math.inf),
    "LeakyRelu": lambda x, alpha=0.01: apply("prelu", x, alpha),
    "ThresholdedRelu": lambda x, alpha=1.0: apply("if_above", x, alpha, x, 0.0),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: clip(x * alpha + beta, 0.0, 1.0),
    "HardSwish": lambda x: x * clip(x * (1 / 6) + 0.5, 0.0, 1.0),
    "Swish": lambda x, alpha=1.0: x * apply("sigmoid", x * alpha),
    "Mish": lambda x: x * apply("tanh", apply("softplus", x)),
    "Gelu": _gelu,
    "Elu": _elu,
    "Celu": lambda x, alpha=1.0: _elu(x, alpha, alpha),
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: _elu(x, alpha) * gamma,
    "Softsign": lambda x: x / (apply("abs", x) + 1.0),
    "Neg": lambda x: x * -1.0,
    "Reciprocal": lambda x: apply("div", 1.0, x),
}


@translates(*_PLAIN)
def _plain(call: Call) -> Node:
    return apply(call.operator.lower(), call.real())


@translates(*_ACTIVATIONS)
def _activation(call: Call) -> Node:
    return _ACTIVATIONS[call.operator](call.real(), **call.options)


@translates(*_FOLDS)
def _fold(call: Call) -> Node:
    operands = [call.real(i) for i in range(len(call.inputs))]
    for x, gate in (operands, operands[::-1]) if call.operator == "Mul" else ():
        if gate.operator == "sigmoid" and gate.inputs == (x,):
            return apply("silu", x)
    result = functools.reduce(functools.partial(apply, _FOLDS[call.operator]), operands)
    return result * (1 / len(operands)) if call.operator == "Mean" else result


@translates("Clip")
def _clip(call: Call) -> Node:
    def bound(place: int, name: str, usual: float) -> Operand:
        node = call.given(place)
        return node if node and node.kind != "constant" else float(call.numbers(place, name, [usual])[0])

    return clip(call.real(), bound(1, "min", -math.inf), bound(2, "max", math.inf))


@translates("Pow")
def _power(call: Call) -> Node:
    x, exponent = call.real(), call.numbers(1)
    powers = {1: x, 2: x * x, 3: x * x * x, 0.5: apply("sqrt", x), -1: apply("div", 1.0, x)}
    if len(exponent) != 1 or exponent[0] not in powers or call[1].rank > x.rank:
        raise UnsupportedError("its exponent is not a small whole number")
    return powers[exponent[0]]


@translates("Cast")
def _cast(call: Call) -> Node:
    if call.options["to"] != 1 or call[0].dtype not in ("float32", "int32", *BYTE_TYPES):
        raise UnsupportedError("it is no conversion of a small integer to float32")
    return converted(call[0], "float32")


@translates("QuantizeLinear")
def _quantize(call: Call) -> Node:
    usual = {0: "uint8", 2: "uint8", 3: "int8"}.get(call.options.get("output_dtype", 0), "float16")
    return quantize(call.real(), *_parameters(call, usual))


@translates("DequantizeLinear")
def _dequantize(call: Call) -> Node:
    return dequantize(call[0], *_parameters(call, call[0].dtype))


def quantize(x: Node, scale: np.ndarray, zero_point: np.ndarray) -> Node:
    if zero_point.dtype.name not in BYTE_TYPES:
        raise UnsupportedError(f"it quantizes to {zero_point.dtype}; expected uint8 or int8")
    if x.kind == "constant":
        limits = np.iinfo(zero_point.dtype)
        codes = np.clip(np.rint(x["value"] / scale) + zero_point, limits.min, limits.max)
        return constant(codes.astype(zero_point.dtype))
    return Node("quantize", (x,), x.shape, zero_point.dtype.name, {"scale": scale, "zero_point": zero_point})


def dequantize(x: Node, scale: np.ndarray, zero_point: np.ndarray) -> Node:
    """A constant remembers its `codes`, for a convolution that can use those."""
    if x.kind == "constant":
        real = constant((x["value"].astype("float32") - zero_point.astype("float32")) * scale)
        byte = x.dtype.replace("int4", "int8") if x.dtype in QUANTIZED_TYPES else x.dtype
        return real.changed((), codes=(x["value"].astype(byte), scale, zero_point.astype(byte)))
    if x.dtype not in (*BYTE_TYPES, "int32"):
        raise UnsupportedError(f"it dequantizes {x.dtype}; expected uint8 or int8")
    return Node("dequantize", (x,), x.shape, "float32", {"scale": scale, "zero_point": zero_point})


def _parameters(call: Call, usual_type: str) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the zero point, shaped to broadcast."""
    scale, rank = call.value(1), call[0].rank
    if call.options.get("block_size") or call[1].dtype != "float32":
        raise UnsupportedError("its scales are for blocks, or not float32")
    zero_point = call.value(2, usual=np.zeros(scale.shape, usual_type))
    axis = call.axis(1) if scale.size > 1 else None
    shape = [-1 if i == axis else 1 for i in range(rank)]
    return scale.reshape(shape), zero_point.reshape(shape)

"""Elementwise operators."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from convsmith.core.errors import UnsupportedError
from convsmith.graph import activations
from convsmith.graph.elementwise import Operand, apply, cast, clip, less, negation, where
from convsmith.graph.scalars import LIBRARY_FUNCTIONS, is_float
from convsmith.graph.structure import Tensor
from convsmith.graph.views import aligned, broadcast

from .call import Call, translates
from .types import HALVES

_OF_FLOATS = ("Erf", "Exp", "Log", "Sigmoid", "Softplus", "Sqrt", "Tanh", *map(str.title, LIBRARY_FUNCTIONS))
_OF_ANY = {name: name.lower() for name in ("Abs", "Floor", "Ceil", "Round")} | {"IsNaN": "is_nan"}
_FOLDS = {
    name: name.lower()
    for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "And", "Or", "Xor", "Equal", "Less")
}
_FOLDS |= {"Sum": "add", "PRelu": "prelu", "LessOrEqual": "less_equal"}
_FOLDS |= {f"Bitwise{name}": name.lower() for name in ("And", "Or", "Xor")}

_ACTIVATIONS: dict[str, Any] = {  # their keywords are ONNX's attributes
    "LeakyRelu": activations.leaky_relu,
    "ThresholdedRelu": lambda x, alpha=1.0: where(less(alpha, x), x, 0),
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": activations.hardswish,
    "Swish": lambda x, alpha=1.0: x * apply("sigmoid", x if alpha == 1 else x * alpha),
    "Mish": activations.mish,
    "Gelu": activations.gelu,
    "Elu": activations.elu,
    "Celu": lambda x, alpha=1.0: activations.elu(x, alpha, alpha),
    "Selu": lambda x, alpha=1.67326319, gamma=1.05070102: activations.elu(x, alpha) * gamma,
    "Softsign": lambda x: x / (apply("abs", x) + 1),
    "Shrink": lambda x, bias=0.0, lambd=0.5: where(
        less(x, -lambd), x + bias, where(less(lambd, x), x - bias, 0)
    ),
}
_OTHERS: dict[str, Callable[..., Tensor]] = {
    "Relu": activations.relu,
    "Neg": lambda x: x * -1,
    "Reciprocal": lambda x: 1 / x,
    "Sign": activations.sign,
    "Not": negation,
    "BitwiseNot": lambda x: apply("xor", x, np.array(-1).astype(x.dtype)),
    "Greater": lambda a, b: less(b, a),
    "GreaterOrEqual": lambda a, b: apply("less_equal", b, a),
    "Where": where,
    "Mean": lambda *terms: sum(terms[1:], terms[0]) * (1 / len(terms)),
}


@translates(*_OF_FLOATS)
def _of_floats(call: Call) -> Tensor:
    return apply(call.operator.lower(), call.floats())


@translates(*_OF_ANY)
def _of_any(call: Call) -> Tensor:
    return apply(_OF_ANY[call.operator], call[0])


@translates(*_ACTIVATIONS)
def _activation(call: Call) -> Tensor:
    function = _ACTIVATIONS[call.operator]
    names = inspect.signature(function).parameters.keys() & call.attributes.keys()
    return function(call.real(), **{name: call.option(name) for name in names})


@translates(*_OTHERS)
def _other(call: Call) -> Tensor:
    return _OTHERS[call.operator](*call.every_input())


@translates(*_FOLDS)
def _fold(call: Call) -> Tensor:
    return functools.reduce(functools.partial(apply, _FOLDS[call.operator]), call.every_input())


@translates("Mod")
def _mod(call: Call) -> Tensor:
    if is_float(call[0].dtype) and not call.option("fmod"):
        raise UnsupportedError("it takes floats modulo a signed divisor")
    return apply("remainder" if call.option("fmod") else "modulo", call[0], call[1])


@translates("BitShift")
def _bit_shift(call: Call) -> Tensor:
    x, count = call[0], call[1]
    if not x.dtype.startswith("uint"):
        raise UnsupportedError("it shifts signed integers")
    bits = int(x.dtype.removeprefix("uint"))
    return where(
        less(count, bits),
        apply(f"shift_{call.option('direction').lower()}", x, clip(count, most=bits - 1)),
        0,
    )


@translates("IsInf")
def _is_infinite(call: Call) -> Tensor:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if call.option(name, 1)]
    tests = [apply("equal", call[0], sign * math.inf) for sign in signs] or [less(call[0], -math.inf)]
    return functools.reduce(functools.partial(apply, "or"), tests)


@translates("Clip")
def _clip(call: Call) -> Tensor:
    def bound(place: int, name: str, usual: float) -> Operand:
        tensor = call.given(place)
        return tensor if tensor and not tensor.is_known else call.numbers(place, name, [usual])[0]

    return clip(call[0], bound(1, "min", -math.inf), bound(2, "max", math.inf))


@translates("Pow")
def _power(call: Call) -> Tensor:
    x, exponent = call[0], call[1]
    number = exponent.value.item() if exponent.is_known and exponent.size == 1 else None
    x = x if number is None else aligned(x, broadcast(x.shape, exponent.shape))
    if number in (1, 2, 3):
        return functools.reduce(Tensor.__mul__, [x] * int(number))
    if not is_float(x.dtype):
        return cast(apply("pow", cast(x, "float64"), cast(exponent, "float64")), x.dtype)
    return (
        apply("sqrt", x)
        if number == 0.5
        else 1 / x
        if number == -1
        else apply("pow", x, cast(exponent, x.dtype))
    )


@translates("Cast", "CastLike")
def _cast(call: Call) -> Tensor:
    call.ignores("saturate", "round_mode")  # they concern 8-bit floats
    x, dtype = call[0], call[1].dtype if call.operator == "CastLike" else call.dtype("to", "")
    return cast(cast(x, "float32") if dtype in HALVES else x, dtype)

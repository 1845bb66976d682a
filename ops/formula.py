"""Elementwise arithmetic and activations, in operations that every vector unit has. A NaN stays a NaN."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence

from tvm import tirx

from convsmith.core.formula import COPY, Formula

from .stages import Expr

LEAKY_SLOPE = 0.01
ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer, ties to even, in the low bits
ROUNDER_BITS = 0x4B400000
FLAT = 80.0  # beyond it a sigmoid is 0 or 1 but for 2e-35, which is not yet a slow denormal


def evaluate(formula: Formula, inputs: Sequence[Expr], dtype: str) -> Expr:
    """The result is converted to `dtype`, whose range it must be inside."""
    if formula == COPY:
        return inputs[0].astype(dtype)
    values, bindings = list[Expr](), list[tuple[Expr, Expr]]()
    uses = Counter(
        i for term in formula.terms if term.operator not in ("input", "number") for i in term.arguments
    )
    for place, (operator, arguments) in enumerate(formula.terms):
        if operator == "number":
            values.append(_number(arguments[0]))
            continue
        given = [inputs[arguments[0]]] if operator == "input" else [values[i] for i in arguments]
        if operator not in ("input", "add"):  # a product that only a sum uses is fused into it
            given = [_bound(each, bindings) for each in given]
        value = OPERATORS[operator](*given)
        values.append(value if operator == "mul" and uses[place] == 1 else _bound(value, bindings))
    result = values[-1] if dtype.startswith("float") else values[-1].astype("int32")
    return functools.reduce(
        lambda body, binding: tirx.Let(*binding, body), bindings[::-1], result.astype(dtype)
    )


def _bound(value: Expr, bindings: list[tuple[Expr, Expr]]) -> Expr:
    if isinstance(value, tirx.Var | tirx.FloatImm):
        return value
    bindings.append((tirx.Var("term", "float32"), value))
    return bindings[-1][0]


def activate(name: str, x: Expr) -> Expr:
    return named(x, _ACTIVATIONS[name])


def named(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """TIR is a tree, so a value that is used several times needs a name, or its code is repeated."""
    name = tirx.Var("value", value.ty.dtype)
    return tirx.Let(name, value, use(name))


def round_to_int(x: Expr) -> Expr:
    """Half to even, for magnitudes below 2^22."""
    return tirx.reinterpret("int32", x + ROUNDER) - ROUNDER_BITS


def _number(value: Expr) -> Expr:
    return tirx.const(value, "float32") if isinstance(value, int | float) else value


def _at_least(x: Expr, least: Expr) -> Expr:
    return named(x, lambda x: tirx.Select(x < least, _number(least), x))


def _at_most(x: Expr, most: Expr) -> Expr:
    return named(x, lambda x: tirx.Select(x > most, _number(most), x))


def _clamp(x: Expr, least: float, most: float) -> Expr:
    return _at_most(_at_least(x, least), most)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    def horner(x: Expr) -> Expr:
        return functools.reduce(lambda total, coefficient: x * total + coefficient, reversed(coefficients))

    return named(x, horner)


def _power_of_two(x: Expr) -> Expr:
    """For x within 126 of 0: the nearest whole power, times a fit to what is left. Good to 2e-7."""

    def from_parts(x: Expr, shifted: Expr) -> Expr:
        power = tirx.reinterpret("float32", tirx.reinterpret("int32", shifted) << 23)
        fit = [1.0, 0.693146978, 0.240222421, 0.0555073378, 0.00967151375, 0.00132647188]
        return _polynomial(x - (shifted - (ROUNDER + 127)), fit) * power

    return named(x, lambda x: named(x + (ROUNDER + 127), lambda shifted: from_parts(x, shifted)))


def _exp(x: Expr) -> Expr:
    """In two factors, so that it overflows and underflows where it should."""
    half = _power_of_two(_clamp(x, -160.0, 160.0) * (0.5 / math.log(2)))
    return named(half, lambda half: half * half)


def _sigmoid(x: Expr) -> Expr:
    return named(x, lambda x: _unless_far_below(x, 1.0 / _one_plus_decay(x)))


def _silu(x: Expr) -> Expr:
    return named(x, lambda x: _unless_far_below(x, x / _one_plus_decay(x)))


def _unless_far_below(x: Expr, value: Expr) -> Expr:
    return tirx.Select(x < -FLAT, _number(0.0), value)


def _one_plus_decay(x: Expr) -> Expr:
    return _power_of_two(_at_most(x, FLAT) * (-1 / math.log(2))) + 1.0


def _tanh(x: Expr) -> Expr:
    """Near 0, where the quotient would cancel, its series."""
    series = x * _polynomial(x * x, [1.0, -1 / 3, 2 / 15, -17 / 315])
    return tirx.Select(tirx.abs(x) < 0.25, series, _sigmoid(x * 2.0) * 2.0 - 1.0)


def _normal_tail(x: Expr) -> Expr:
    """erfc(|x| / sqrt(2)) / 2, after Abramowitz and Stegun 7.1.26 (off by at most 1e-7)."""
    t = 1.0 / (tirx.abs(x) * (0.3275911 * 0.5**0.5) + 1.0)
    series = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    decay = _power_of_two(_at_least(x * x * (-0.5 / math.log(2)), -FLAT))
    return _polynomial(t, [each / 2 for each in series]) * decay


def _gelu(x: Expr) -> Expr:
    return _at_least(x, 0.0) - tirx.Select(tirx.abs(x) > 12.0, _number(0.0), tirx.abs(x)) * _normal_tail(x)


def _erf(x: Expr) -> Expr:
    series = x * _polynomial(x * x, [each * 2 / math.sqrt(math.pi) for each in (1, -1 / 3, 1 / 10, -1 / 42)])
    size = 1.0 - named(x * math.sqrt(2), _normal_tail) * 2.0
    return tirx.Select(tirx.abs(x) < 0.25, series, named(size, lambda y: tirx.Select(x < 0.0, y * -1.0, y)))


def _softplus(x: Expr) -> Expr:
    """max(x, 0) + log(1 + u), with u = exp(-|x|), by the series of the inverse tanh of u / (2 + u)."""

    def logarithm(s: Expr) -> Expr:
        return s * _polynomial(s * s, [2 / (2 * i + 1) for i in range(7)])

    u = _power_of_two(_at_most(tirx.abs(x), FLAT) * (-1 / math.log(2)))
    return _at_least(x, 0.0) + named(named(u, lambda u: u / (u + 2.0)), logarithm)


def _prelu(x: Expr, slope: Expr) -> Expr:
    return tirx.Select(x < 0.0, x * slope, x)


def _unless_nan(x: Expr, value: Expr) -> Expr:
    return tirx.Select(tirx.abs(x) <= math.inf, value, x)


OPERATORS: dict[str, Callable[..., Expr]] = {  # of a Formula; their arguments have names or are numbers
    "input": lambda x: x.astype("float32"),
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "at_least": _at_least,
    "at_most": _at_most,
    "max": lambda a, b: _unless_nan(b, _at_least(a, b)),
    "min": lambda a, b: _unless_nan(b, _at_most(a, b)),
    "if_above": lambda x, limit, then, otherwise: tirx.Select(x > limit, then, otherwise),
    "abs": tirx.abs,
    "sqrt": tirx.sqrt,
    "round": lambda x: named(x + ROUNDER, lambda shifted: shifted - ROUNDER),  # below 2^22
    "prelu": _prelu,
    "exp": _exp,
    "sigmoid": _sigmoid,
    "silu": _silu,
    "tanh": _tanh,
    "erf": _erf,
    "gelu": _gelu,
    "softplus": _softplus,
}
_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {  # of a Problem
    "relu": lambda x: _at_least(x, 0.0),
    "relu6": lambda x: _clamp(x, 0.0, 6.0),
    "leaky_relu": lambda x: _prelu(x, LEAKY_SLOPE),
    "hardswish": lambda x: x * _clamp(x * (1 / 6) + 0.5, 0.0, 1.0),
    "sigmoid": _sigmoid,
    "silu": _silu,
    "gelu": _gelu,
}

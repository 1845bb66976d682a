"""Activations, in operations that every vector unit has. A NaN stays a NaN."""

import functools
from collections.abc import Callable, Sequence

from tvm import tirx

from .stages import Expr

LEAKY_SLOPE = 0.01
ROUNDER = 1.5 * 2**23  # adding it leaves a float32's nearest integer, ties to even, in the low bits
ROUNDER_BITS = 0x4B400000


def _named(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """TIR is a tree, so a value that is used several times needs a name, or its code is repeated."""
    name = tirx.Var("value", value.ty.dtype)
    return tirx.Let(name, value, use(name))


def _at_least(x: Expr, least: float) -> Expr:
    return _named(x, lambda x: tirx.Select(x < least, tirx.const(least, "float32"), x))


def _clamp(x: Expr, least: float, most: float) -> Expr:
    return _named(_at_least(x, least), lambda x: tirx.Select(x > most, tirx.const(most, "float32"), x))


def round_to_int(x: Expr) -> Expr:
    """Half to even, for magnitudes below 2^22."""
    return tirx.reinterpret("int32", x + ROUNDER) - ROUNDER_BITS


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    def horner(x: Expr) -> Expr:
        return functools.reduce(lambda total, coefficient: x * total + coefficient, reversed(coefficients))

    return _named(x, horner)


def _exp(x: Expr) -> Expr:
    """2^n times a Taylor series in what is left, which is at most ln(2) / 2. Good to about 3e-7."""

    def from_parts(x: Expr, n: Expr) -> Expr:
        rest = n.astype("float32") * -0.693359375 + x + n.astype("float32") * 2.12194440e-4
        power = tirx.reinterpret("float32", (n + 127) << 23)
        return _polynomial(rest, [1, 1, 1 / 2, 1 / 6, 1 / 24, 1 / 120, 1 / 720]) * power

    return _named(_clamp(x, -87.0, 88.0), lambda x: from_parts(x, round_to_int(x * 1.44269504)))


def _gelu(x: Expr) -> Expr:
    """The exact GELU, with erfc from Abramowitz and Stegun 7.1.26 (off by at most 1.5e-7)."""
    t = 1.0 / (tirx.abs(x) * (0.3275911 * 0.5**0.5) + 1.0)
    series = _polynomial(t, [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429])
    return x * _named(series * _exp(x * x * -0.5) * 0.5, lambda tail: tirx.Select(x < 0.0, tail, 1.0 - tail))


def activate(name: str, x: Expr) -> Expr:
    return _named(x, _ACTIVATIONS[name])


_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda x: _at_least(x, 0.0),
    "relu6": lambda x: _clamp(x, 0.0, 6.0),
    "leaky_relu": lambda x: tirx.Select(x < 0.0, x * LEAKY_SLOPE, x),
    "hardswish": lambda x: x * _clamp(x * (1 / 6) + 0.5, 0.0, 1.0),
    "sigmoid": lambda x: 1.0 / (_exp(x * -1.0) + 1.0),
    "silu": lambda x: x / (_exp(x * -1.0) + 1.0),
    "gelu": _gelu,
}

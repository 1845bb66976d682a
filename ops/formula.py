"""A `Formula` in TIR, by operations that every vector unit has or else by the C library.

A NaN stays a NaN.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence

from tvm import tirx

from convsmith.core.formula import ROUNDER, Formula
from convsmith.graph.scalars import LIBRARY_FUNCTIONS

from .stages import Expr, live

ROUNDER_BITS = 0x4B400000
FLAT = 80.0  # beyond it a sigmoid is 0 or 1 but for 2e-35, which is not yet a slow denormal


def stored_type(dtype: str) -> str:
    """A truth value is a byte that holds 0 or 1."""
    return "uint8" if dtype == "bool" else dtype


def evaluate(formula: Formula, inputs: Sequence[Expr]) -> Expr:
    values, bindings = list[Expr](), list[tuple[Expr, Expr]]()
    uses = Counter(
        i for term in formula.terms if term.operator not in ("input", "number") for i in term.arguments
    )
    for place, (operator, arguments, dtype) in enumerate(formula.terms):
        if operator == "number":
            number = live(arguments[0])
            is_plain = isinstance(number, int | float)
            values.append(tirx.const(number + 0, stored_type(dtype)) if is_plain else _cast(number, dtype))
            continue
        if operator == "input":
            value = inputs[arguments[0]]
        elif (operator, dtype) == ("cast", "int32") and formula.terms[arguments[0]].operator == "round_small":
            value = round_to_int(_bound(values[formula.terms[arguments[0]].arguments[0]], bindings))
        else:  # a product that only a sum uses is fused into it
            given = [values[i] if operator == "add" else _bound(values[i], bindings) for i in arguments]
            value = _cast(given[0], dtype) if operator == "cast" else _operated(operator, given)
        is_used_once = place == len(formula.terms) - 1 or (operator == "mul" and uses[place] == 1)
        values.append(value if is_used_once else _bound(value, bindings))
    return functools.reduce(lambda body, binding: tirx.Let(*binding, body), bindings[::-1], values[-1])


def _bound(value: Expr, bindings: list[tuple[Expr, Expr]]) -> Expr:
    if isinstance(value, tirx.Var | tirx.FloatImm | tirx.IntImm):
        return value
    bindings.append((tirx.Var("term", _type(value)), value))
    return bindings[-1][0]


def _type(value: Expr) -> str:
    return str(value.ty.dtype)


def _operated(operator: str, given: Sequence[Expr]) -> Expr:
    """Hides `x * 0`, `0 / x`, `x - x` and `x == x` from TVM, which simplifies as if there were no NaNs."""
    dtype = _type(given[-1])
    if "float" in dtype and operator in ("mul", "div"):
        given = [_hidden_zero(dtype) if getattr(each, "value", None) == 0 else each for each in given]
    if "float" in dtype and len(given) == 2 and given[0].same_as(given[1]):
        if operator == "sub":
            return tirx.abs(given[0]) * _hidden_zero(dtype)
        if operator in ("equal", "less_equal"):
            return _truth(tirx.isnan(given[0]), False)
    return (_IN_FLOAT64 if dtype == "float64" and operator in _IN_FLOAT64 else OPERATORS)[operator](*given)


def _hidden_zero(dtype: str = "float32") -> Expr:
    return tirx.call_intrin(dtype, "tirx.fabs", tirx.const(0, dtype))


def _truth(condition: Expr, wanted: bool = True) -> Expr:
    return tirx.Select(
        tirx.convert(condition), tirx.const(int(wanted), "uint8"), tirx.const(int(not wanted), "uint8")
    )


def _cast(x: Expr, dtype: str) -> Expr:
    if dtype == "bool":
        return _truth(tirx.EQ(x, _number(0, x)), False)
    is_narrowed = "float" in _type(x) and dtype.endswith(("int8", "int16"))
    return (x.astype("int32") if is_narrowed else x).astype(dtype)


def _library(name: str) -> Callable[..., Expr]:
    return lambda *x: tirx.call_pure_extern(_type(x[0]), name + "f" * (_type(x[0]) == "float32"), *x)


def _safe_divisor(a: Expr, b: Expr) -> Expr:
    """An integer division by 0, or of the least integer by -1, would end the process."""
    one, is_signed = _number(1, b), _type(b).startswith("int")
    overflows = tirx.Select(tirx.EQ(a, tirx.min_value(_type(b))), one, b) if is_signed else b
    return tirx.Select(tirx.EQ(b, _number(0, b)), one, tirx.Select(b < _number(0, b), overflows, b))


def _divided(a: Expr, b: Expr) -> Expr:
    return tirx.Div(a, b if "float" in _type(b) else _safe_divisor(a, b))


def _remainder(a: Expr, b: Expr) -> Expr:
    return _library("fmod")(a, b) if "float" in _type(b) else tirx.Mod(a, _safe_divisor(a, b))


def _modulo(a: Expr, b: Expr) -> Expr:
    def signed(rest: Expr) -> Expr:
        zero = _number(0, b)
        return rest + tirx.Select(
            b < zero, tirx.Select(rest > zero, b, zero), tirx.Select(rest < zero, b, zero)
        )

    return named(_remainder(a, b), signed)


def _shift(shift: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    return lambda x, count: tirx.Select(count < _number(x.ty.dtype.bits, x), shift(x, count), _number(0, x))


def named(value: Expr, use: Callable[[Expr], Expr]) -> Expr:
    """TIR is a tree, so a value that is used several times needs a name, or its code is repeated."""
    name = tirx.Var("value", value.ty.dtype)
    return tirx.Let(name, value, use(name))


def round_to_int(x: Expr) -> Expr:
    """Half to even, for magnitudes below 2^22."""
    return tirx.reinterpret("int32", x + ROUNDER) - ROUNDER_BITS


def _number(value: Expr, like: Expr = None) -> Expr:
    return (
        tirx.const(value, "float32" if like is None else _type(like))
        if isinstance(value, int | float)
        else value
    )


def _at_least(x: Expr, least: Expr) -> Expr:
    return named(x, lambda x: tirx.Select(x < least, _number(least, x), x))


def _at_most(x: Expr, most: Expr) -> Expr:
    return named(x, lambda x: tirx.Select(x > most, _number(most, x), x))


def _clamp(x: Expr, least: float, most: float) -> Expr:
    return _at_most(_at_least(x, least), most)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    def horner(x: Expr) -> Expr:
        return functools.reduce(lambda total, coefficient: x * total + coefficient, reversed(coefficients))

    return named(x, horner)


def _power_of_two(x: Expr) -> Expr:
    """Computes 2^x for |x| up to 126, as the nearest whole power times a fit to the rest, to within 2e-7."""

    def from_parts(x: Expr, shifted: Expr) -> Expr:
        power = tirx.reinterpret("float32", tirx.reinterpret("int32", shifted) << 23)
        fit = [1.0, 0.693146978, 0.240222421, 0.0555073378, 0.00967151375, 0.00132647188]
        return _polynomial(x - (shifted - (ROUNDER + 127)), fit) * power

    return named(x, lambda x: named(x + (ROUNDER + 127), lambda shifted: from_parts(x, shifted)))


def _exp(x: Expr) -> Expr:
    """Computes e^x as two factors, so that it overflows and underflows where it should."""
    half = _power_of_two(_clamp(x, -160.0, 160.0) * (0.5 / math.log(2)))
    return named(half, lambda half: half * half)


def exp_below_zero(x: Expr) -> Expr:
    """Is quicker than `exp`, for an x that is not positive. Below -FLAT it is exactly 0."""
    return named(x, lambda x: tirx.Select(x < -FLAT, _number(0.0), _power_of_two(x * (1 / math.log(2)))))


def _log(x: Expr) -> Expr:
    """Splits x into a power of two and a factor m near 1, for the series of atanh((m - 1) / (m + 1))."""

    def from_bits(bits: Expr, exponent: Expr) -> Expr:
        m = tirx.reinterpret("float32", bits - (exponent << 23))
        whole = exponent.astype("float32") - tirx.Select(is_denormal, _number(23.0), _number(0.0))
        return whole * math.log(2) + named(named(m, lambda m: (m - 1.0) / (m + 1.0)), _twice_inverse_tanh)

    is_denormal = x < 2.0**-126
    normal = tirx.reinterpret("int32", tirx.Select(is_denormal, x * 2.0**23, x))
    usual = named(normal, lambda bits: named((bits - 0x3F3504F3) >> 23, functools.partial(from_bits, bits)))
    at_the_ends = tirx.Select(
        x > 0.0, x, tirx.Select(tirx.EQ(x, _number(0.0)), _number(-math.inf), _number(math.nan))
    )
    return tirx.Select(x > 0.0, tirx.Select(x < math.inf, usual, at_the_ends), at_the_ends)


def _twice_inverse_tanh(s: Expr) -> Expr:
    return s * _polynomial(s * s, [2 / (2 * i + 1) for i in range(7)])


def _sigmoid(x: Expr) -> Expr:
    return named(x, lambda x: tirx.Select(x < -FLAT, _number(0.0), 1.0 / _one_plus_decay(x)))


def _silu(x: Expr) -> Expr:
    return named(x, lambda x: tirx.Select(x < -FLAT, x * _hidden_zero(), x / _one_plus_decay(x)))


def _one_plus_decay(x: Expr) -> Expr:
    return _power_of_two(_at_most(x, FLAT) * (-1 / math.log(2))) + 1.0


def _tanh(x: Expr) -> Expr:
    """Near 0, where the quotient would cancel, its series."""
    series = x * _polynomial(x * x, [1.0, -1 / 3, 2 / 15, -17 / 315])
    return tirx.Select(tirx.abs(x) < 0.25, series, _sigmoid(x * 2.0) * 2.0 - 1.0)


def _normal_tail(x: Expr) -> Expr:
    """Computes erfc(|x| / sqrt(2)) / 2 to within 1e-7, from a weighted minimax fit to its logarithm."""
    fit = [-1.0, -1.15110884, -0.459164317, -0.0526666279, 7.36315614e-3, -4.07002291e-4, -5.76896459e-5]
    tail = _power_of_two(_polynomial(tirx.abs(x), [*fit, 8.85747937e-6]))
    return tirx.Select(tirx.abs(x) > 6.0, _number(0.0), tail)


def _gelu(x: Expr) -> Expr:
    """Minus infinity gives a NaN, as the product of the definition does."""
    return x * named(_normal_tail(x), lambda tail: tirx.Select(x > 0.0, 1.0 - tail, tail))


def _erf(x: Expr) -> Expr:
    series = x * _polynomial(x * x, [each * 2 / math.sqrt(math.pi) for each in (1, -1 / 3, 1 / 10, -1 / 42)])
    size = 1.0 - named(x * math.sqrt(2), _normal_tail) * 2.0
    return tirx.Select(tirx.abs(x) < 0.25, series, named(size, lambda y: tirx.Select(x < 0.0, y * -1.0, y)))


def _softplus(x: Expr) -> Expr:
    """max(x, 0) + log(1 + u), with u = exp(-|x|), by the series of the inverse tanh of u / (2 + u)."""
    u = _power_of_two(_at_most(tirx.abs(x), FLAT) * (-1 / math.log(2)))
    rest = named(named(u, lambda u: u / (u + 2.0)), _twice_inverse_tanh)
    return _at_least(x, 0.0) + tirx.Select(x < -FLAT, _number(0.0), rest)


def _prelu(x: Expr, slope: Expr) -> Expr:
    return tirx.Select(
        x < _number(0, x), x * (_hidden_zero(_type(x)) if getattr(slope, "value", None) == 0 else slope), x
    )


def _unless_nan(x: Expr, value: Expr) -> Expr:
    return tirx.Select(tirx.isnan(x), x, value) if "float" in _type(x) else value


OPERATORS: dict[str, Callable[..., Expr]] = {  # their arguments have names or are numbers
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _divided,
    "remainder": _remainder,
    "modulo": _modulo,
    "max": lambda a, b: _unless_nan(b, _at_least(a, b)),
    "min": lambda a, b: _unless_nan(b, _at_most(a, b)),
    "at_least": _at_least,
    "at_most": _at_most,
    "equal": lambda a, b: _truth(tirx.EQ(a, b)),
    "less": lambda a, b: _truth(tirx.LT(a, b)),
    "less_equal": lambda a, b: _truth(tirx.LE(a, b)),
    "is_nan": lambda x: _truth(tirx.isnan(x)),
    "where": lambda test, then, otherwise: tirx.Select(tirx.EQ(test, _number(0, test)), otherwise, then),
    "and": tirx.bitwise_and,
    "or": tirx.bitwise_or,
    "xor": tirx.bitwise_xor,
    "shift_left": _shift(tirx.shift_left),
    "shift_right": _shift(tirx.shift_right),
    "bits": lambda x: tirx.reinterpret("int32", x),
    "from_bits": lambda x: tirx.reinterpret("float32", x),
    "abs": lambda x: (
        tirx.abs(x) if "float" in _type(x) else tirx.Select(x < _number(0, x), _number(0, x) - x, x)
    ),
    "sqrt": tirx.sqrt,
    "floor": tirx.floor,
    "ceil": tirx.ceil,
    "round": tirx.nearbyint,
    "round_small": lambda x: named(x + ROUNDER, lambda shifted: shifted - ROUNDER),
    "prelu": _prelu,
    "exp": _exp,
    "log": _log,
    "sigmoid": _sigmoid,
    "silu": _silu,
    "tanh": _tanh,
    "erf": _erf,
    "gelu": _gelu,
    "softplus": _softplus,
    **{name: _library(name) for name in (*LIBRARY_FUNCTIONS, "pow")},
}
_IN_FLOAT64: dict[str, Callable[..., Expr]] = {
    **{name: _library(name) for name in ("exp", "log", "tanh", "erf")},
    "sigmoid": lambda x: _number(1, x) / (_library("exp")(_number(0, x) - x) + _number(1, x)),
    "silu": lambda x: x * _IN_FLOAT64["sigmoid"](x),
    "gelu": lambda x: x * _library("erfc")(x * _number(-(0.5**0.5), x)) * _number(0.5, x),
    "softplus": lambda x: _at_least(x, 0) + _library("log1p")(_library("exp")(_number(0, x) - tirx.abs(x))),
}

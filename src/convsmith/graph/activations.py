"""Activations, and the one matcher that recognizes them however a model has spelled them out."""

import itertools
import math
from collections.abc import Callable

from convsmith.core.formula import ACTIVATIONS, COMMUTATIVE, COPY, Formula

from .elementwise import Map, apply, clip, less, where
from .structure import Graph, Tensor

MOST_OPERATORS = 6  # in one spelling

_of = Formula.of


def _products(*factors: Formula | float) -> list[Formula]:
    """Lists each way to multiply three factors."""
    return [_of("mul", _of("mul", factors[i - 2], factors[i - 1]), factors[i]) for i in range(3)]


_ERFS = [
    _of("add", _of("erf", scaled), 1) for scaled in (_of("div", COPY, 2**0.5), _of("mul", COPY, 0.5**0.5))
]
_RAMP = ACTIVATIONS["relu6"].given([_of("add", COPY, 3)])
SPELLINGS = [
    *(("gelu", each) for erf in _ERFS for each in _products(COPY, erf, 0.5)),
    ("silu", _of("mul", COPY, ACTIVATIONS["sigmoid"])),
    ("hardswish", _of("div", _of("mul", COPY, _RAMP), 6)),
    ("hardswish", _of("mul", COPY, _of("div", _RAMP, 6))),
    *reversed(ACTIVATIONS.items()),  # so that the longer of two comes first
]


def activation_of(result: Tensor) -> tuple[str, Tensor] | None:
    """Returns the name and the input of the activation that gives this tensor, if one does."""
    if isinstance(result.operation, Map) and result.dtype == "float32":
        for name, formula in SPELLINGS:
            found = _input_of(formula, len(formula.terms) - 1, result, None)
            if found is not None and found.shape == result.shape:
                return name, found
    return None


def activation_after(graph: Graph, x: Tensor) -> tuple[str, Tensor] | None:
    """Returns the name and the result of the longest activation that is all that uses x, if one is."""
    inside, found = [x], None
    while len(inside) <= MOST_OPERATORS:
        users = [user for each in inside for user in graph.users[each] if user.result not in inside]
        ready = (
            u
            for u in users
            if isinstance(u.operation, Map) and all(i in inside or i.is_known for i in u.inputs)
        )
        if (last := next(ready, None)) is None:
            break
        is_closed = set(users) == {last} and graph.exposed.isdisjoint(inside)
        if is_closed and (match := activation_of(last.result)) and match[1] is x:
            found = match[0], last.result
        inside.append(last.result)
    return found


def _input_of(formula: Formula, place: int, given: Tensor | float, x: Tensor | None) -> Tensor | None:
    """Matches a term with a tensor. Returns the formula's input, which must be `x` if that is known."""
    operator, arguments, _ = formula.terms[place]
    if not isinstance(given, Tensor):
        return None
    if operator == "input":
        return given if x in (None, given) else None
    if not isinstance(given.operation, Map) or given.operation.operator != operator:
        return None
    terms = given.operation.formula.terms
    own = (terms[i] for i in terms[-1].arguments)
    operands = [given.inputs[t.arguments[0]] if t.operator == "input" else t.arguments[0] for t in own]
    for ordering in itertools.permutations(operands) if operator in COMMUTATIVE else [operands]:
        found = x
        for inner, operand in zip(arguments, ordering, strict=True):
            if formula.terms[inner].operator == "number":
                if not _is_about(operand, formula.terms[inner].arguments[0]):
                    break
            elif (found := _input_of(formula, inner, operand, found)) is None:
                break
        else:
            return found
    return None


def _is_about(operand: Tensor | float, number: float) -> bool:
    if isinstance(operand, Tensor):
        return operand.is_known and operand.size == 1 and _is_about(operand.value.item(), number)
    return isinstance(operand, float) and math.isclose(operand, number, rel_tol=1e-6)


def relu(x: Tensor) -> Tensor:
    return clip(x, 0)


def leaky_relu(x: Tensor, alpha: float = 0.01) -> Tensor:
    return apply("prelu", x, alpha)


def hard_sigmoid(x: Tensor, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clip(x * alpha + beta, 0, 1)


def hardswish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, 1 / 6)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return apply("gelu", x)
    return x * apply("sigmoid", x * (x * x * (0.044715 * math.sqrt(8 / math.pi)) + math.sqrt(8 / math.pi)))


def elu(x: Tensor, alpha: float = 1.0, width: float = 1.0) -> Tensor:
    below = apply("exp", x if width == 1 else x / width) - 1
    return where(less(0, x), x, below if alpha == 1 else below * alpha)


def mish(x: Tensor) -> Tensor:
    return x * apply("tanh", apply("softplus", x))


def sign(x: Tensor) -> Tensor:
    """Zeros and NaNs stay as they are."""
    positive = where(less(0, x), 1, x)
    return positive if x.dtype.startswith("u") else where(less(x, 0), -1, positive)


BY_NAME: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": relu,
    "relu6": lambda x: clip(x, 0, 6),
    "leaky_relu": leaky_relu,
    "hardswish": hardswish,
    **{name: lambda x, name=name: apply(name, x) for name in ("sigmoid", "silu", "gelu")},
}

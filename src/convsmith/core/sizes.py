"""`Size`: a length that is known only at the call, as a formula over a few unknowns.

It does arithmetic like an integer, so that shapes and strides can hold either. It never turns into one: code
that needs the number itself raises `NeedsNumberError`, and so can't silently fit the typical size alone.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from . import index as ix
from .errors import UnsupportedError
from .index import Index

MOST, MOST_BOUNDED = 2**31, 2**17
LARGE = 720720 << 6  # an order between sizes is the one that holds when all unknowns are this large

Dim = Any  # an int or a Size


class NeedsNumberError(UnsupportedError):
    def __init__(self, *_: object) -> None:
        super().__init__("it can't follow a size that changes")


class Condition(NamedTuple):
    """What a model asks of its sizes: `surplus >= 0`."""

    surplus: "Size"
    fault: str


@dataclass(eq=False)
class Unknowns:
    """They are a built function's run-time extents, in order. The first is the batch."""

    names: list[str] = field(default_factory=lambda: ["batch"])
    typical: list[int] = field(default_factory=lambda: [1])
    conditions: dict[Index, Condition] = field(default_factory=dict)
    asker: str = ""

    @property
    def batch(self) -> "Size":
        return Size(ix.variable(0, MOST), self)

    def named(self, name: str, typical: int) -> "Size":
        if name not in self.names[1:]:
            self.names.append(name)
            self.typical.append(typical)
        return Size(ix.variable(self.names.index(name, 1), MOST, least=1), self)

    @contextlib.contextmanager
    def asked_by(self, asker: str) -> Iterator[None]:
        """Meanwhile, each comparison's outcome becomes a condition."""
        self.asker = asker
        try:
            yield
        finally:
            self.asker = ""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"conditions": {}}


class Size:
    __slots__ = ("index", "unknowns")

    def __init__(self, index: Index, unknowns: Unknowns) -> None:
        self.index, self.unknowns = index, unknowns

    def at(self, values: Iterable[int]) -> int:
        return ix.substitute(self.index, dict(enumerate(map(ix.constant, values)))).constant

    def __eq__(self, other: object) -> bool:
        """Whether they are the same formula."""
        return isinstance(other, Size) and self.index == other.index

    def __hash__(self) -> int:
        return hash(self.index)

    def __index__(self, *_: object) -> int:
        raise NeedsNumberError

    __int__ = __float__ = __truediv__ = __rtruediv__ = __index__

    def __str__(self) -> str:
        return _spelled(self.index, self.unknowns.names)

    def __repr__(self) -> str:
        """As cache keys need it: by the unknowns' places, and with the typical value."""
        return f"<{_spelled(self.index, [f'#{i}' for i in range(self.index.depth + 1)])}: {typical(self)}>"

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return self if self >= 0 else -self

    def __add__(self, other: Dim) -> Dim:
        return self._of(self.index.plus(_index(other)))

    def __sub__(self, other: Dim) -> Dim:
        return self._of(self.index.plus(_index(other), -1))

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __mul__(self, other: Dim) -> Dim:
        """The factors stay apart, so that a division can find them again."""
        (a, first), (b, second) = _factored(self.index), _factored(_index(other))
        return self._of(ix.of_factors([*first, *second]).times(a * b))

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        return self._of(_divided(self.index, _index(other)))

    def __rfloordiv__(self, other: Dim) -> Dim:
        return self._of(_divided(_index(other), self.index))

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __ge__(self, other: Dim) -> bool:
        return _is_natural(self - other)

    def __gt__(self, other: Dim) -> bool:
        return _is_natural(self - other - 1)

    def __le__(self, other: Dim) -> bool:
        return _is_natural(other - self)

    def __lt__(self, other: Dim) -> bool:
        return _is_natural(other - self - 1)

    def _of(self, index: Index) -> Dim:
        return Size(index, self.unknowns) if index.terms else index.constant


def is_open(*sizes: Dim) -> bool:
    return any(isinstance(size, Size) for size in sizes)


def typical(size: Dim) -> int:
    return size.at(size.unknowns.typical) if isinstance(size, Size) else int(size)


def typical_shape(shape: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(map(typical, shape))


def when_large(size: Dim) -> int:
    return size.at([LARGE] * len(size.unknowns.names)) if isinstance(size, Size) else int(size)


def bounds(size: Dim) -> tuple[int, int]:
    return ix.bounds(_index(size))


def is_bounded(size: Dim) -> bool:
    """Whether it stays small at every size, as a remainder does."""
    return max(map(abs, bounds(size))) <= MOST_BOUNDED


def smaller(a: Dim, b: Dim) -> Dim:
    """Unlike `min`, at every size."""
    known = a if isinstance(a, Size) else b
    return known._of(ix.minimum(*sorted((_index(a), _index(b))))) if isinstance(known, Size) else min(a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return a + b - smaller(a, b)


def require(surplus: Dim, fault: str) -> bool:
    """Whether `surplus >= 0` can hold. If it needn't, each call checks it."""
    if isinstance(surplus, Size) and bounds(surplus)[0] < 0:
        condition = Condition(surplus, f"{surplus.unknowns.asker} {fault}".strip())
        surplus.unknowns.conditions.setdefault(surplus.index, condition)
    return bounds(surplus)[1] >= 0


def agree(a: Dim, b: Dim) -> bool:
    """Whether they can be equal. If they needn't be, each call checks it."""
    fault = f"needs {a} and {b} to be equal"
    return a == b or (require(a - b, fault) and require(b - a, fault))


def _is_natural(surplus: Dim) -> bool:
    holds = when_large(surplus) >= 0
    if isinstance(surplus, Size) and surplus.unknowns.asker:
        require(surplus if holds else -surplus - 1, "needs a larger input")
    return holds


def _index(size: Dim) -> Index:
    if isinstance(size, Size | Index):
        return size.index if isinstance(size, Size) else size
    if isinstance(size, float):
        raise NeedsNumberError
    return ix.constant(int(size))


def _factored(index: Index) -> tuple[int, list[Index]]:
    if not index.terms:
        return index.constant, []
    content = math.gcd(index.constant, *(weight for _, weight in index.terms))
    content *= 1 if index.terms[-1][1] > 0 else -1
    rest = ix.quotient(index, content)
    return content, list(
        ix.factors(rest.terms[0][0]) if len(rest.terms) == 1 and not rest.constant else [rest]
    )


def _divided(dividend: Index, divisor: Index) -> Index:
    (a, above), (b, below) = _factored(dividend), _factored(divisor)
    for factor in list(below):
        if factor in above:
            above.remove(factor)
            below.remove(factor)
    dividend = ix.of_factors(above).times(a)
    if above and not below and is_bounded(dividend) and a % b:  # taken apart, its bounds would be lost
        return ix.alone(ix.Atom(dividend.depth, "quotient", (dividend, b)))
    if a < 0 < b and not below:  # so that a rounding up has one form, however it was written
        return ix.quotient(dividend.times(-1).shifted(b - 1), b).times(-1)
    return ix.ratio(dividend, ix.of_factors(below).times(b))


def _spelled(index: Index, names: list[str]) -> str:
    def operand(each: Index | int) -> str:
        text = _spelled(each, names) if isinstance(each, Index) else str(each)
        return f"({text})" if " " in text else text

    def atom(each: ix.Atom) -> str:
        if each.kind == "variable":
            return names[each.depth]
        if each.kind == "minimum":
            return f"min({', '.join(_spelled(arg, names) for arg in each.args)})"
        return (" * " if each.kind == "product" else " // ").join(map(operand, each.args))

    terms = [atom(a) if weight == 1 else f"{weight} * {operand(ix.alone(a))}" for a, weight in index.terms]
    return " + ".join(terms + [str(index.constant)] * bool(index.constant or not terms)).replace("+ -", "- ")

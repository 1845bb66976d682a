"""`Formula`: a chain of elementwise steps, as a value. ops/formula.py says what each operator computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

COSTLY = frozenset({"div", "sqrt", "exp", "softplus", "sigmoid", "silu", "tanh", "erf", "gelu"})


class Term(NamedTuple):
    operator: str  # or "input" or "number", whose one argument is its place or its value
    arguments: tuple[Any, ...]  # the places of earlier terms


@dataclass(frozen=True)
class Formula:
    """The last term is the result. All are float32, except that `COPY` moves any type as it is."""

    terms: tuple[Term, ...]

    @staticmethod
    def input(place: int) -> "Formula":
        return Formula((Term("input", (place,)),))

    @staticmethod
    def number(value: float) -> "Formula":
        return Formula((Term("number", (float(value),)),))

    @staticmethod
    def of(operator: str, *arguments: "Formula") -> "Formula":
        places = tuple(range(len(arguments)))
        return Formula((*(Term("input", (i,)) for i in places), Term(operator, places))).given(arguments)

    def given(self, inputs: Sequence["Formula"]) -> "Formula":
        """With a formula in place of each input. What they share is computed once."""
        known: dict[Term, int] = {}

        def append(formula: Formula, substitutes: Sequence[Formula] | None) -> int:
            places: list[int] = []
            for term in formula.terms:
                if term.operator == "input" and substitutes is not None:
                    places.append(append(substitutes[term.arguments[0]], None))
                    continue
                if term.operator not in ("input", "number"):
                    term = Term(term.operator, tuple(places[i] for i in term.arguments))
                places.append(known.setdefault(term, len(known)))
            return places[-1]

        last = append(self, inputs)
        return Formula(tuple(known)[: last + 1])

    @property
    def operators(self) -> list[str]:
        return [term.operator for term in self.terms if term.operator not in ("input", "number")]

    @property
    def is_cheap(self) -> bool:
        return not COSTLY.intersection(self.operators)


COPY = Formula.input(0)

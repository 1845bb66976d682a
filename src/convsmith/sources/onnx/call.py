"""One ONNX node, as the functions that translate it see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.graph import Node


@dataclass(frozen=True)
class Call:
    """A translation raises UnsupportedError for a form that it leaves to TVM."""

    operator: str
    inputs: Sequence[Node | None]
    options: dict[str, Any]
    outputs: int
    opset: int

    def __getitem__(self, place: int) -> Node:
        if (node := self.given(place)) is None:
            raise ArgumentError(f"its input {place} is missing")
        return node

    def given(self, place: int) -> Node | None:
        return self.inputs[place] if place < len(self.inputs) else None

    def real(self, place: int = 0) -> Node:
        if self[place].dtype != "float32":
            raise UnsupportedError(f"it is in {self[place].dtype}; expected float32")
        return self[place]

    def value(self, place: int, attribute: str = "", usual: Any = None) -> Any:
        """A constant input, or the attribute that older opsets have in its place."""
        if (node := self.given(place)) is None:
            return np.asarray(self.options[attribute]) if attribute in self.options else usual
        if node.kind != "constant":
            raise UnsupportedError(f"its input {place} is not a constant")
        return node["value"]

    def numbers(self, place: int, attribute: str = "", usual: Sequence[Any] = ()) -> list[Any]:
        return list(np.ravel(self.value(place, attribute, usual)).tolist())

    def axis(self, usual: int, rank: int | None = None) -> int:
        return self.axes([self.options.get("axis", usual)], rank)[0]

    def axes(self, numbers: Sequence[int], rank: int | None = None) -> list[int]:
        rank = self[0].rank if rank is None else rank
        if not all(-rank <= number < rank for number in numbers):
            raise ArgumentError(f"it names the axes {list(numbers)} of a tensor that has {rank}")
        return [number % rank for number in numbers]


Translation = Callable[[Call], Node | Sequence[Node]]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*operators: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(operators, translation))
        return translation

    return register

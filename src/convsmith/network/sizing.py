"""Turns the formulas of a network for any size into instructions that each call works through."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from convsmith.core.errors import ArgumentError
from convsmith.core.graph import Graph
from convsmith.core.index import Atom, Index
from convsmith.core.sizes import Dim, Size, Unknowns, typical
from convsmith.runtime.sizing import ADD, AXIS, DIVIDE, MINIMUM, MULTIPLY, NUMBER, REQUIRE, TOO_LARGE, Sizing

from .memory import aligned, lifetimes, rivals_of
from .steps import Step
from .views import Buffer


class Calculator:
    """Each method returns the place of a value. The unknowns come first, as the steps' extents."""

    def __init__(self, graph: Graph, unknowns: Unknowns, batched: Sequence[str]) -> None:
        self._graph, self._places, self._faults = graph, dict[tuple[int, int, int], int](), [TOO_LARGE]
        axes = [
            (i, axis, size) for i, node in enumerate(graph.inputs) for axis, size in enumerate(node.shape)
        ]
        self.of(1)
        for number in range(1, len(unknowns.names)):
            self._place(
                AXIS, *next(a[:2] for a in axes if isinstance(a[2], Size) and a[2].index.depth == number)
            )
        for number, axis, size in axes:
            name, given = graph.inputs[number]["name"], self._place(AXIS, number, axis)
            if axis or name not in batched:
                gap = self.sum(self.of(-size), given)
                self._require(
                    self._place(MINIMUM, gap, self._negative(gap)), f"axis {axis} of {name} must be {size}"
                )
            if axis:
                self._require(self.sum(given, self.of(-1)), f"{name} is empty")
        for surplus, fault in unknowns.conditions.values():
            if typical(surplus) < 0:
                sizes = ", ".join(map("{} = {}".format, unknowns.names[1:], unknowns.typical[1:]))
                raise ArgumentError(f"the typical sizes, {sizes}, don't fit the model: {fault}")
            self._require(self.of(surplus), fault)

    def of(self, size: Dim) -> int:
        return self._index(size.index) if isinstance(size, Size) else self._place(NUMBER, size, 0)

    def sum(self, a: int, b: int) -> int:
        return self._place(ADD, a, b)

    def arena(self, steps: Sequence[Step], offsets: Mapping[Buffer, int]) -> dict[Buffer, int]:
        """Buffers lie in the order that they have at the typical size, each just above its rivals below."""
        rivals, starts, ends = rivals_of(lifetimes(steps)), {}, dict[Buffer, int]()
        for buffer in sorted(offsets, key=offsets.__getitem__):
            starts[buffer] = self._largest([ends[each] for each in rivals[buffer] if each in ends])
            ends[buffer] = self.sum(starts[buffer], self.of(aligned(buffer.bytes)))
        self._arena_bytes = self._largest(list(ends.values()))
        return starts

    def finished(self) -> Sizing:
        ports = [*self._graph.inputs, *self._graph.outputs.values()]
        shapes = [[self.of(size) for size in node.shape] for node in ports]
        sizes = [self.of(math.prod(node.shape) * np.dtype(node.dtype).itemsize) for node in ports]
        formulas = [[str(size) for size in node.shape] for node in ports]
        return Sizing(list(self._places), self._faults, shapes, sizes, self._arena_bytes, formulas)

    def _place(self, operation: int, a: int, b: int) -> int:
        return self._places.setdefault((operation, int(a), int(b)), len(self._places))

    def _require(self, place: int, fault: str) -> None:
        self._place(REQUIRE, place, len(self._faults))
        self._faults.append(fault)

    def _negative(self, place: int) -> int:
        return self._place(MULTIPLY, place, self.of(-1))

    def _largest(self, places: Sequence[int]) -> int:
        least = functools.partial(self._place, MINIMUM)
        return self._negative(functools.reduce(least, map(self._negative, places), self.of(0)))

    def _index(self, index: Index | int) -> int:
        if isinstance(index, int):
            return self.of(index)
        terms = (self._place(MULTIPLY, self._atom(atom), self.of(weight)) for atom, weight in index.terms)
        return functools.reduce(self.sum, terms, self.of(index.constant))

    def _atom(self, atom: Atom) -> int:
        if atom.kind == "variable":
            return atom.depth
        operation = {"minimum": MINIMUM, "product": MULTIPLY}.get(atom.kind, DIVIDE)
        return functools.reduce(functools.partial(self._place, operation), map(self._index, atom.args))

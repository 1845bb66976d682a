"""A loop nest as straight vector code: unrolled, vectorized, and split into cases."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from tvm import tirx

from convsmith.core import index as ix
from convsmith.core.hardware import CACHE_LINE

from .. import hints
from ..nest import Loop, Memory, Statement, Store
from .access import Accessor
from .evaluate import Evaluator
from .guards import Guarded, sequence
from .scope import Lane, Scope, Splitter, Transposition, Undecided, negated, tightest
from .skipping import bounds_from_tables, tests_for_any_effect
from .tasks import Tasks
from .vectors import Value, int64

MAX_STREAMED_LINES = 64
TASKS, THREADS, SETUP, PREPARED, PASS = range(5)  # the fields of `Progress`


class Expander:
    """Writes the code for the tasks from `first` to before `last`. `progress` is the runtime's `Progress`."""

    def __init__(
        self,
        access: Accessor,
        memories: dict[str, Memory],
        tasks: Tasks,
        first: Any,
        last: Any,
        progress: Any,
    ) -> None:
        self.access, self.memories, self.evaluator = access, memories, Evaluator(access)
        self._tasks, self._range, self._progress = tasks, (first, last), progress

    def phase(self, root: Statement) -> Any:
        return sequence(self._statements([root], Scope({}, {}, self.access.extents)))

    def _statements(self, nodes: list[Statement], scope: Scope) -> list[Any]:
        return [
            statement
            for node in nodes
            for statement in (
                self._store(node, scope) if isinstance(node, Store) else self._loop(node, scope)
            )
        ]

    def _store(self, node: Store, scope: Scope, value: Value | None = None) -> list[Any]:
        mask = scope.mask(node.tests)
        if mask.is_empty:
            return []
        evaluator, offset = self.evaluator, scope.resolve(node.offset)
        value = value or evaluator.value(node.value, scope.guarded_by(node.tests))
        evaluator.note_access(node.memory, offset, scope)
        statements = evaluator.prelude + self.access.store(node.memory, offset, value, mask, scope.lane)
        evaluator.prelude = []
        if mask.scalar:
            return [Guarded({test: self.access.condition((test,)) for test in mask.scalar}, statements)]
        return statements

    def _loop(self, loop: Loop, scope: Scope) -> list[Any]:
        if not (own := loop.hints_on_tensors(hints.PREFETCH)):
            return self._by_kind(loop, scope)
        outside = self.evaluator.prefetch_distances
        self.evaluator.prefetch_distances = outside | {name: int(distance) for name, distance in own}
        try:
            return self._by_kind(loop, scope)
        finally:
            self.evaluator.prefetch_distances = outside

    def _by_kind(self, loop: Loop, scope: Scope) -> list[Any]:
        extent = scope.resolve(loop.extent)
        if extent == ix.constant(1):
            return self._iteration(loop, scope.at(loop.depth, 0))
        if loop.kind == tirx.ForKind.VECTORIZED:
            return self._statements(loop.body, scope._replace(lane=Lane(loop.depth, extent.constant)))
        if loop.kind == tirx.ForKind.UNROLLED:
            return self._unrolled(loop, Lane(loop.depth, extent.constant), scope)
        scope = scope.within(loop)
        if hints.REPEAT in loop.hints:
            copies = []
            for i in range(extent.constant):
                self.access.enter_loop(loop.depth, int64(i))
                copies.append(sequence(self._iteration(loop, scope)))
            return copies
        trips = self.access.index(extent)
        if hints.TRIPS in loop.hints:
            memory = self.memories[loop.hints[hints.TRIPS]]
            trips = tirx.Cast("int64", self.access.element(memory, ix.constant(memory.start)))
        for bound in bounds_from_tables(loop, scope.extents):
            trips = tirx.Min(trips, self.access.index(scope.resolve(bound)))
        counter = tirx.Var(f"loop{loop.depth}", "int64")
        self.access.enter_loop(loop.depth, counter)
        begin = int64(0)
        if span := self._tasks.spans.get(loop):
            begin, trips, scope = self._clipped(loop, span, trips, scope)
        body = self._iteration(loop, scope)
        return [tirx.For(counter, begin, trips, tirx.ForKind.SERIAL, sequence(body))] if body else []

    def _clipped(self, loop: Loop, span: ix.Index, trips: Any, scope: Scope) -> tuple[Any, Any, Scope]:
        """Returns the first turn that holds a task of the range, how many do, and the scope inside."""
        before, size = (
            self.access.index(scope.resolve(scope.task)),
            tirx.Max(self.access.index(span), int64(1)),
        )
        begin = tirx.Div(tirx.Max(self._range[0] - before, int64(0)), size)
        end = tirx.Min(tirx.Div(self._range[1] - before + size - 1, size), trips)
        own = ix.product(ix.variable(loop.depth, ix.bounds(loop.extent)[1]), span)
        return begin, end - begin, scope._replace(task=scope.task.plus(own))

    def _unrolled(self, loop: Loop, own: Lane, scope: Scope) -> list[Any]:
        inner = loop.body[0]
        dot = (
            hints.DOT in loop.hints
            and isinstance(inner, Store)
            and self.evaluator.dot(inner.value, own, scope, loop.hints)
        )
        if dot and isinstance(inner, Store):
            return self._store(inner, scope, dot)
        if hints.WAVEFRONT in loop.hints and isinstance(inner, Loop) and inner.kind == tirx.ForKind.UNROLLED:
            a, b = map(int, loop.hints[hints.WAVEFRONT])
            pairs = itertools.product(range(own.count), range(inner.extent.constant))
            ordered = sorted(pairs, key=lambda pair: a * pair[0] + b * pair[1])
            scopes = (scope.at(loop.depth, i).at(inner.depth, j) for i, j in ordered)
            return [statement for each in scopes for statement in self._statements(inner.body, each)]
        prelude: list[Any] = []
        if hints.TRANSPOSE in loop.hints:
            scope = scope._replace(
                transposition=Transposition(own, loop.hints[hints.TRANSPOSE] == hints.TOTAL, prelude)
            )
        copies = [self._statements(loop.body, scope.at(loop.depth, i)) for i in range(own.count)]
        return functools.reduce(list.__add__, copies, prelude)

    def _iteration(self, loop: Loop, scope: Scope) -> list[Any]:
        """The body of a loop that stays a loop."""
        needed, plain = [], scope._replace(splitters=())
        may_skip = scope.extents or hints.SKIP in loop.hints
        for test in map(scope.resolve, tests_for_any_effect(loop, scope.extents) if may_skip else ()):
            if (verdict := plain.decide(test)) is False:
                return []
            needed += [test] * (verdict is None)
        body = self._specialized(loop, functools.reduce(Scope.assuming, needed, scope))
        conditions = {test: self.access.condition((test,)) for test in needed}
        return [Guarded(conditions, [sequence(body)])] if needed and body else body

    def _specialized(self, loop: Loop, scope: Scope) -> list[Any]:
        if hints.CASES not in loop.hints:
            return self._body(loop, scope)
        splitter = Splitter(loop.depth, str(loop.hints[hints.CASES]))
        return self._cases(loop, splitter, scope._replace(splitters=(*scope.splitters, splitter)))

    def _cases(self, loop: Loop, splitter: Splitter, scope: Scope) -> list[Any]:
        try:
            return self._interior_or_not(loop, splitter, scope)
        except Undecided as undecided:
            if undecided.splitter is not splitter:
                raise
            test = undecided.test
        splitter.cases += 1
        then, otherwise = (
            self._cases(loop, splitter, scope.assuming(side)) for side in (test, negated(test))
        )
        return self._branch((test,), then, otherwise)

    def _interior_or_not(self, loop: Loop, splitter: Splitter, scope: Scope) -> list[Any]:
        """Two cases for all the tests that get none of their own."""
        splitter.seen.clear()
        border = self._body(loop, scope)
        tests = tightest(splitter.seen)
        for test in tests:
            if scope._replace(splitters=()).decide(scope.resolve(test)) is False:
                return border
            scope = scope.assuming(test)
        return self._branch(tests, self._body(loop, scope), border) if tests else border

    def _body(self, loop: Loop, scope: Scope) -> list[Any]:
        self.evaluator.prefetched, self.evaluator.prelude = set(), []
        statements, setup = self._streams(loop, scope), self._tasks.setup_of(loop)
        if not setup:
            return statements + self._statements(loop.body, scope)
        run = self.access.index(scope.resolve(scope.task))
        for is_setup, nodes in itertools.groupby(loop.body, setup.__contains__):
            own, is_due = (
                self._statements(list(nodes), scope),
                tirx.NE(tirx.BufferLoad(self._progress, [PREPARED]), run),
            )
            statements += [tirx.IfThenElse(is_due, sequence(own), None)] if is_setup and own else own
        return [*statements, tirx.BufferStore(self._progress, run, [PREPARED])]

    def _streams(self, loop: Loop, scope: Scope) -> list[Any]:
        prefetches = []
        for name, value in loop.hints_on_tensors(hints.STREAM):
            memory, (size, lead) = self.memories[name], (int(lines) * CACHE_LINE for lines in list(value)[:2])
            iterations, iteration = scope.iterations // (int(value[2]) or 1), scope.resolve(scope.iteration)
            iteration = ix.remainder(iteration, iterations) if int(value[2]) else iteration
            itemsize, share = np.dtype(memory.dtype).itemsize, size / iterations
            done = ix.quotient(iteration.times(round(share / itemsize * 4096)), 4096)
            for line in range(min(math.ceil(share / CACHE_LINE), MAX_STREAMED_LINES)):
                ahead = done.shifted(memory.start + (lead + line * CACHE_LINE) // itemsize)
                prefetches.append(self.access.prefetch(memory, ahead, level=2))
        return prefetches

    def _branch(self, tests: tuple[ix.Index, ...], then: list[Any], otherwise: list[Any]) -> list[Any]:
        if not (then or otherwise):
            return []
        return [tirx.IfThenElse(self.access.condition(tests), sequence(then), sequence(otherwise))]

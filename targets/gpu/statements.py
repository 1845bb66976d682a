"""A kernel's loops and stores as C, with the barriers that its local memory needs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tvm.tirx import ForKind

from convsmith.core import index as ix

from .. import hints
from ..nest import Choice, Loop, Memory, Statement, Store, Tests
from . import intrinsics
from .accesses import buffer_count, group_memories, loads_in, stores_in
from .dialect import Dialect, Value
from .expressions import Expressions
from .scope import NEVER, Scope
from .writer import THREAD_DEPTHS, variable_name


class Statements:
    def __init__(self, dialect: Dialect, memories: dict[str, Memory], copies_asynchronously: bool) -> None:
        self.dialect, self.out, self.expressions = dialect, dialect.out, Expressions(dialect)
        self._memories, self._copies_asynchronously = memories, copies_asynchronously

    def sequence(self, body: Sequence[Statement], scope: Scope) -> None:
        filled: set[Memory] = set()
        used: set[Memory] = set()
        for statement in body:
            reads, writes = group_memories(statement)
            if ready := reads & filled:
                self._barrier()
                filled, used = set(), used | ready
            filled |= writes
            self._statement(statement, scope)
        if used and scope.repeats:  # before they are filled again
            self._barrier()

    def _barrier(self) -> None:
        self.out.line(self.dialect.barrier())
        self.out.forget_loads()

    def _statement(self, node: Statement, scope: Scope) -> None:
        if isinstance(node, Store):
            self._store(node, scope)
        elif hints.DOT in node.hints:
            intrinsics.dot_product(self.out, node, scope)
        elif hints.FRAGMENT in node.hints:
            intrinsics.fragment_product(self.out, node, scope)
        elif buffer_count(node) > 1:
            self._pipelined(node, scope)
        elif hints.INPUT_ORDER in node.hints:
            for store, inner in sorted(_flattened([node], scope), key=lambda each: _input_address(*each)):
                self._store(store, inner)
        elif _is_flat(node):
            for inner in _iterations(node, scope):
                self.sequence(node.body, inner)
        else:
            with self._rolled(node, scope) as inner:
                self.sequence(node.body, inner)

    @contextlib.contextmanager
    def _rolled(self, loop: Loop, scope: Scope) -> Iterator[Scope]:
        name, end = variable_name(loop.depth), self.out.index(ix.substitute(loop.extent, scope.values))
        if trips := loop.hints.get(hints.TRIPS):
            memory = self._memories[trips]
            (end,) = self.dialect.load(memory, ix.constant(memory.start), 1, "").parts
        self.out.forget_loads()
        with self.out.block(f"for (int {name} = 0; {name} < {end}; {name}++)"):
            yield replace(scope, repeats=True)

    def _pipelined(self, loop: Loop, scope: Scope) -> None:
        """While one step's tiles are used, later ones travel to registers, or to their place."""
        fills, buffers = [each for each in loop.body if group_memories(each)[1]], buffer_count(loop)
        tiles = {store.memory for fill in fills for store in stores_in(fill)}
        step = ix.variable(loop.depth, loop.extent.constant)

        def during(now: ix.Index, outer: Scope) -> Scope:
            shifts = {tile.name: ix.remainder(now, buffers).times(tile.size) for tile in tiles}
            return replace(outer.at(loop.depth, now), shifts={**outer.shifts, **shifts})

        ahead = [self._fetch(fills, during(ix.constant(first), scope), ()) for first in range(buffers - 1)]
        self._land([each for underway in ahead for each in underway], buffers)
        with self._rolled(loop, scope) as inner:
            exists = loop.extent.plus(step, -1).shifted(-1)  # of the step that the scope stands at
            underway = self._fetch(fills, during(step.shifted(buffers - 1), inner), (exists,))
            self.sequence([each for each in loop.body if each not in fills], during(step, inner))
            # The barrier must come last: PoCL 7.1 miscompiles a loop with guarded stores behind it.
            self._land(underway, buffers)

    def _fetch(
        self, fills: Sequence[Statement], scope: Scope, tests: Tests
    ) -> list[tuple[Store, Scope, Value]]:
        underway = []
        for store, inner in _flattened(fills, scope):
            store = replace(store, tests=store.tests + tests)
            if not (self._copies_asynchronously and self._copy_asynchronously(store, inner)):
                value = self.expressions.value(store.value, inner.guarded_by(store.tests))
                underway.append((store, inner, value))
        if self._copies_asynchronously:
            self.out.line("commit_copies();")
        return underway

    def _land(self, underway: Sequence[tuple[Store, Scope, Value]], buffers: int) -> None:
        """The next step's tiles are then ready."""
        for store, scope, value in underway:
            self._put(store, scope, value)
        if self._copies_asynchronously:
            self.out.line(f"await_copies<{buffers - 2}>();")
        self._barrier()

    def _copy_asynchronously(self, store: Store, scope: Scope) -> bool:
        tests, copy = scope.open_tests(store.tests), intrinsics.asynchronous_copy(self.out, store, scope)
        if tests is None or copy is None:
            return False
        if tests != NEVER:
            with self._if(tests, scope) as inner:
                self.out.line(f"if ({copy[1]}) {copy[0]}" if copy[1] else copy[0])
                if copy[1] and isinstance(store.value, Choice):
                    with self.out.block("else"):
                        self._store(replace(store, value=store.value.otherwise), inner)
        return True

    @contextlib.contextmanager
    def _if(self, tests: Tests, scope: Scope) -> Iterator[Scope]:
        with self.out.block(f"if ({self.out.condition(tests)})") if tests else contextlib.nullcontext():
            yield replace(scope, known=scope.known + tests)

    def _store(self, store: Store, scope: Scope) -> None:
        tests = scope.open_tests(store.tests)
        if tests is None:  # those that the lanes agree on
            tests = scope.open_tests(
                tuple(each for each in store.tests if scope.open_tests((each,)) is not None)
            )
        if tests != NEVER:
            with self._if(tests or (), scope) as inner:
                self._put(store, inner, self.expressions.value(store.value, inner.guarded_by(store.tests)))

    def _put(self, store: Store, scope: Scope, value: Value) -> None:
        memory, tests = store.memory, scope.open_tests(store.tests)
        if tests == NEVER:
            return
        first = offset = scope.offset(memory, store.offset)
        if scope.lanes > 1:
            neighbours = None if tests is None or store.adds else scope.first_of_neighbours(offset)
            if neighbours is None or not self.dialect.can_move(memory, neighbours, scope.lanes):
                for lane, text in zip(
                    scope.each_lane(), self.dialect.lanes_of(value, scope.lanes), strict=True
                ):
                    self._put(store, lane, Value(value.dtype, (text,)))
                return
            first = neighbours
        with self._if(tests or (), scope):
            if store.adds:
                self.out.line(self.dialect.atomic_add(memory, first, value.parts[0]))
            else:
                self.out.line(self.dialect.store(memory, first, scope.lanes, value))
        if memory.scope != "local":
            self.out.forget_loads()


def _input_address(update: Store, scope: Scope) -> int:
    _, first, *_ = loads_in(update.value)
    return scope.offset(first.memory, first.offset).constant


def _is_flat(loop: Loop) -> bool:
    """Whether it leaves no loop in the source."""
    return loop.kind != ForKind.SERIAL or loop.extent == ix.constant(1)


def _iterations(loop: Loop, scope: Scope) -> list[Scope]:
    count = loop.extent.constant
    if loop.kind == ForKind.THREAD_BINDING:
        return [scope.at(loop.depth, ix.variable(THREAD_DEPTHS[loop.hints[hints.THREAD]], count))]
    if loop.kind == ForKind.VECTORIZED and count > 1:
        return [replace(scope, lane_depth=loop.depth, lanes=count)]
    scope = replace(scope, repeats=scope.repeats or count > 1)
    return [scope.at(loop.depth, ix.constant(i)) for i in range(count)]


def _flattened(body: Sequence[Statement], scope: Scope) -> Iterator[tuple[Store, Scope]]:
    for node in body:
        if isinstance(node, Store):
            yield node, scope
            continue
        assert _is_flat(node), "these loops must be unrolled"
        for inner in _iterations(node, scope):
            yield from _flattened(node.body, inner)

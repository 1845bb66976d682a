"""Loads and stores: the cheapest instructions that touch exactly the elements under a mask."""

import functools
from typing import Any

from tvm import tirx

from convsmith.core import index as ix
from convsmith.core.hardware import Target
from convsmith.core.index import Atom, Index

from ..nest import Memory, Tests
from .scope import Lane, Mask
from .vectors import Value, booleans, int64, integers, literal, named, shuffle, vector_type

LEAST_INDEX = -(2**48)  # a product's bounds are far wider than its values


class Accessor:
    def __init__(self, target: Target, buffers: dict[str, Any], extents: int, head: list[Any]) -> None:
        self.target, self.buffers, self.extents = target, buffers, extents
        self._head = head  # of the function; it gets what depends on the extents alone
        self._named: dict[Atom, Any] = {}
        self.counters: dict[int, Any] = {}  # the TIR variable of each enclosing loop, by depth
        self._sums: dict[ix.Terms, Any] = {}

    def enter_loop(self, depth: int, counter: Any) -> None:
        self.counters[depth] = counter
        self._sums.clear()

    def index(self, index: Index) -> Any:
        if not index.terms:
            return int64(index.constant)
        if index.terms not in self._sums:
            products = (tirx.Mul(self._atom(atom), int64(weight)) for atom, weight in index.terms)
            self._sums[index.terms] = functools.reduce(tirx.Add, products)
        return tirx.Add(self._sums[index.terms], int64(index.constant))

    def _atom(self, atom: Atom) -> Any:
        if atom.kind == "variable":
            return self.counters[atom.depth]
        if atom.depth >= self.extents or atom.kind == "entry":
            return self._computed(atom)
        if atom not in self._named:
            self._head.append(tirx.Bind(name := tirx.Var("size", "int64"), self._computed(atom)))
            self._named[atom] = name
        return self._named[atom]

    def _computed(self, atom: Atom) -> Any:
        if atom.kind in ("minimum", "product"):
            return functools.reduce(
                tirx.Min if atom.kind == "minimum" else tirx.Mul, map(self.index, atom.args)
            )
        if atom.kind == "ratio":
            above, below = self.index(atom.args[0]), tirx.Max(self.index(atom.args[1]), int64(1))
            return tirx.Cast("int64", tirx.Div(tirx.Cast("uint64", above), tirx.Cast("uint64", below)))
        if atom.kind == "entry":
            return tirx.Cast("int64", tirx.BufferLoad(self.buffers[atom.args[1]], [self.index(atom.args[0])]))
        dividend, divisor = atom.args
        least = max(ix.bounds(dividend)[0], LEAST_INDEX)
        lift = max(0, -(least // divisor))  # unsigned division is cheaper, and floors
        lifted = tirx.Cast("uint64", self.index(dividend.shifted(lift * divisor)))
        return tirx.Sub(tirx.Cast("int64", tirx.Div(lifted, literal(divisor, "uint64").expr)), int64(lift))

    def number(self, index: Index, dtype: str, lane: Lane | None) -> Value:
        if lane is None or index.depth != lane.depth:
            return Value(tirx.Cast(dtype, self.index(index)), dtype)
        each = [tirx.Cast(dtype, self.index(_at_lane((index,), lane, i)[0])) for i in range(lane.width)]
        return Value(shuffle(each, range(lane.width)), dtype, lane.width)

    def condition(self, tests: Tests) -> Any:
        return functools.reduce(tirx.And, (tirx.GE(self.index(test), int64(0)) for test in tests))

    def lane_condition(self, mask: Mask, lane: Lane) -> Any:
        conditions = [booleans(mask.active)]
        for test in mask.vector:
            if parts := ix.by_lane(test, lane.depth, lane.width):
                limit = tirx.Broadcast(tirx.Cast("int32", self.index(parts[0].times(-1))), lane.width)
                conditions.append(tirx.GE(integers(parts[1]), limit))
            else:
                each = [self.condition(_at_lane((test,), lane, i)) for i in range(lane.width)]
                conditions.append(shuffle(each, range(lane.width)))
        return functools.reduce(tirx.And, conditions)

    def element(self, memory: Memory, offset: Index, count: int = 1) -> Any:
        return tirx.BufferLoad(self.buffers[memory.name], [self._ramp(offset, count)])

    def load(self, memory: Memory, offset: Index, mask: Mask, lane: Lane | None) -> Value:
        """Lanes outside the mask hold anything."""
        parts = ix.by_lane(offset, lane.depth, lane.width) if lane else (offset, (0,))
        if lane is None or (offset.depth != lane.depth and (not mask.vector or _is_inside(memory, offset))):
            return Value(self.element(memory, offset), memory.dtype)
        runs = _runs(parts[1], mask.active) if parts else []
        if parts is None or (mask.vector and len(runs) > 1):
            return self._load_lane_by_lane(memory, offset, mask, lane)
        base, pattern = parts
        if len(runs) == 1 and (mask.vector or (self.target.has_masks and not all(mask.active))):
            start = base.shifted(pattern[runs[0][0]] - runs[0][0])
            expr = self._masked_load(memory, start, self.lane_condition(mask, lane), lane.width)
            return Value(expr, memory.dtype, lane.width)
        wanted = [pattern[i] if mask.active[i] else pattern[runs[0][0]] for i in range(lane.width)]
        return self._load_and_shuffle(memory, base, wanted)

    def _load_and_shuffle(self, memory: Memory, base: Index, wanted: list[int]) -> Value:
        first, span, width = min(wanted), max(wanted) - min(wanted) + 1, len(wanted)
        if span == 1:
            return Value(self.element(memory, base.shifted(first)), memory.dtype)
        if span > 2 * width:  # as when planes are interleaved, the runs may be neighbours in another order
            places = sorted(set(wanted))
            runs = _runs(tuple(places), (True,) * len(places))
            pieces = [self.element(memory, base.shifted(places[run[0]]), len(run)) for run in runs]
            return Value(shuffle(pieces, list(map(places.index, wanted))), memory.dtype, width)
        padded = 1 << (span - 1).bit_length()
        block = max(padded, min(width, self.target.lanes) if memory.dtype.endswith("32") else 0)
        lead = (base.constant + first) % block
        if lead + span <= block and _is_whole_blocks(memory, base, block):
            first -= lead  # neighbouring windows then share one aligned load, and it needs no mask
            window = self.element(memory, base.shifted(first), block)
        elif padded > span and self.target.has_masks:
            inside = booleans(tuple(i < span for i in range(padded)))
            window = self._masked_load(memory, base.shifted(first), inside, padded)
        else:
            window = self.element(memory, base.shifted(first), span)
        picks = [place - first for place in wanted]
        return Value(
            window if picks == list(range(window.ty.dtype.lanes)) else shuffle([window], picks),
            memory.dtype,
            width,
        )

    def _load_lane_by_lane(self, memory: Memory, offset: Index, mask: Mask, lane: Lane) -> Value:
        zero, elements = literal(0, memory.dtype).expr, []
        for i, active in enumerate(mask.active):
            element = self.element(memory, _at_lane((offset,), lane, i)[0]) if active else zero
            if active and mask.vector:
                element = tirx.if_then_else(self.condition(_at_lane(mask.vector, lane, i)), element, zero)
            elements.append(element)
        return Value(shuffle(elements, range(lane.width)), memory.dtype, lane.width)

    def _masked_load(self, memory: Memory, start: Index, condition: Any, width: int) -> Any:
        kind = vector_type(memory.dtype, width)
        return tirx.op.masked_load(kind, self.buffers[memory.name], self._ramp(start, width), condition)

    def store(self, memory: Memory, offset: Index, value: Value, mask: Mask, lane: Lane | None) -> list[Any]:
        buffer = self.buffers[memory.name]
        if lane is None:
            return [tirx.BufferStore(buffer, value.expr, [self.index(offset)])]
        parts, vector = ix.by_lane(offset, lane.depth, lane.width), value.spread(lane.width)
        runs = _runs(parts[1], mask.active) if parts else []
        if parts and len(runs) == 1:
            place = self._ramp(parts[0].shifted(parts[1][runs[0][0]] - runs[0][0]), lane.width)
            if all(mask.active) and not mask.vector:
                return [tirx.BufferStore(buffer, vector, [place])]
            # LLVM 22 stores all 32 bits when it meets a narrowing store whose mask has a single lane.
            if memory.dtype.endswith("32") and (mask.vector or self.target.has_masks):
                condition = self.lane_condition(mask, lane)
                return [tirx.Evaluate(tirx.op.masked_store(buffer, vector, place, condition))]
        if parts is None or mask.vector:
            runs = [range(i, i + 1) for i, active in enumerate(mask.active) if active]
        statements: list[Any] = []
        whole = named(Value(vector, memory.dtype, lane.width), statements).expr
        for run in runs:
            place = self._ramp(_at_lane((offset,), lane, run[0])[0], len(run))
            piece = tirx.BufferStore(buffer, shuffle([whole], run), [place])
            if mask.vector:
                piece = tirx.IfThenElse(self.condition(_at_lane(mask.vector, lane, run[0])), piece, None)
            statements.append(piece)
        return statements

    def prefetch(self, memory: Memory, offset: Index, level: int = 1) -> Any:
        address = tirx.address_of(self.element(memory, offset))
        return tirx.Evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, 0, 4 - level, 1))

    def _ramp(self, start: Index, count: int) -> Any:
        return self.index(start) if count == 1 else tirx.Ramp(self.index(start), int64(1), count)


def _is_inside(memory: Memory, offset: Index) -> bool:
    least, most = ix.bounds(offset)
    return memory.start <= least and most < memory.start + memory.size


def _is_whole_blocks(memory: Memory, base: Index, block: int) -> bool:
    """Whether the aligned block around an element is known at build time, and lies inside the memory."""
    return all(
        step % block == 0 for step in (memory.start, memory.size, *(weight for _, weight in base.terms))
    )


def _at_lane(indices: Tests, lane: Lane, number: int) -> Tests:
    return tuple(ix.substitute(index, {lane.depth: ix.constant(number)}) for index in indices)


@functools.lru_cache(maxsize=1024)
def _runs(pattern: tuple[int, ...], active: tuple[bool, ...]) -> list[range]:
    """The active lanes, in stretches that are contiguous in memory."""
    runs: list[range] = []
    for i in (i for i, is_active in enumerate(active) if is_active):
        if runs and runs[-1].stop == i and pattern[i] == pattern[i - 1] + 1:
            runs[-1] = range(runs[-1].start, i + 1)
        else:
            runs.append(range(i, i + 1))
    return runs

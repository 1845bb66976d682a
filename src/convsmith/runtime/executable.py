"""A program, loaded into this process with its weights packed."""

import ctypes
import functools
import itertools
import mmap
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.errors import ArgumentError, AssumptionError, NotFiniteError
from . import arrays, threads, watching
from .program import NOT_FINITE, Program, Step
from .recycling import Recycler
from .shim import Program as Function
from .shim import Shim, require_memory

MOST_NAMED = 6  # inputs, in an error

Output = Callable[[tuple[int, ...]], np.ndarray] | None  # gives the caller's plain array for a shape


class _Step(ctypes.Structure):
    _fields_ = (
        ("function", Function),
        ("count", ctypes.c_int64),
        ("operands", ctypes.POINTER(ctypes.c_int64)),
    )


class _Steps(ctypes.Structure):
    _fields_ = (
        ("steps", ctypes.POINTER(_Step)),
        ("ports", ctypes.POINTER(ctypes.c_int64)),
        *((name, ctypes.c_int64) for name in ("count", "inputs", "outputs", "batch")),
        *((name, ctypes.c_int64) for name in ("arena_bytes", "shared_bytes", "thread_bytes")),
        ("values", ctypes.c_void_p),
        ("groups", ctypes.POINTER(ctypes.c_int64)),
        *((name, ctypes.c_int64) for name in ("room", "limit")),
        ("watch", watching.Watch),
    )


class Executable:
    def __init__(
        self,
        program: Program,
        shim: Shim,
        library_of: Callable[[Step], ctypes.CDLL],
        weights: np.ndarray,
        packed: np.ndarray | None = None,
    ) -> None:
        """`packed` is memory for the packed weights. If it is read-only, it already holds them."""
        self.program, self._library_of = program, library_of
        self._weights, self._packed = (
            weights,
            arrays.empty((program.packed_bytes,), "uint8") if packed is None else packed,
        )
        self._constants = [ctypes.c_void_p(arrays.address(each)) for each in (self._weights, self._packed)]
        self._library, self._steps = shim.library, self._table("run", program.steps)
        self._watched = _Steps.from_buffer_copy(self._steps)
        self._watched.watch = watching.WATCH
        self._instructions = program.sizing and _numbers(program.sizing.instructions)
        self._new_outputs = [
            functools.partial(Recycler().empty, dtype=each.dtype) for each in program.outputs
        ]
        self._sized = functools.lru_cache(maxsize=64)(self._calculated)
        for step in (step for step in program.steps if step.pack and self._packed.flags.writeable):
            self._call(self._table("pack", [step]), [], 1)
            _release(weights)
            _release(self._packed)

    def __call__(
        self,
        inputs: Sequence[np.ndarray],
        batch: int = 1,
        symbols: tuple[int, ...] = (),
        spent: np.ndarray | None = None,
        given: Sequence[Output] = (),
    ) -> list[np.ndarray]:
        """Takes plain arrays.

        `symbols` are the values of a plan's, and `spent` has each step's nanoseconds added.
        """
        program = self.program
        values, shapes = self._sized(symbols, batch, *[each.shape for each in inputs])
        pairs = zip(given or self._new_outputs, self._new_outputs, strict=True)
        outputs = [(own or new)(shape) for (own, new), shape in zip(pairs, shapes, strict=True)]
        failures = [np.zeros(len(program.checks), "int32")] if program.checks else []
        clocks = None if spent is None else arrays.address(spent)
        is_main = threading.get_ident() == threading.main_thread().ident
        self._call(
            self._watched if is_main else self._steps, [*inputs, *outputs, *failures], batch, clocks, values
        )
        if is_main:
            watching.raise_if_stopped()
        if failures and failures[0].any():
            faults = list(itertools.compress(program.checks, failures[0]))
            raise NotFiniteError(NOT_FINITE) if NOT_FINITE in faults else ArgumentError(faults[0])
        return outputs

    def _calculated(
        self, symbols: tuple[int, ...], batch: int, *shapes: tuple[int, ...]
    ) -> tuple[Any, list[Any]]:
        """Returns the values of the sizing, if there is one, and the outputs' shapes."""
        program, sizing, values = self.program, self.program.sizing, None
        results = [
            (p.shape[0] // program.runs, *p.shape[1:]) if p.has_batch else p.shape for p in program.outputs
        ]
        if sizing:
            given = [_numbers([shape]) for shape in (*shapes, symbols)]
            values, pointers = (ctypes.c_int64 * len(sizing.instructions))(), map(ctypes.addressof, given)
            lists = (ctypes.c_void_p * len(given))(*pointers)
            fault = self._library.convsmith_calculate(
                self._instructions, ctypes.c_int64(len(values)), lists, values
            )
            if fault >= 0:
                named = (
                    f"{port.name} has shape {shape}"
                    for port, shape in zip(program.inputs[:MOST_NAMED], shapes, strict=False)
                )
                kind = AssumptionError if fault in sizing.assumptions else ArgumentError
                raise kind(
                    f"{', '.join(named) or 'the sizes are ' + str(symbols)}, but {sizing.faults[fault]}"
                )
            results = [tuple(values[place] for place in shape) for shape in sizing.shapes[len(shapes) :]]
        pairs = zip(results, program.outputs, strict=True)
        return values, [
            (own[0] // program.batch * batch, *own[1:]) if port.has_batch else own for own, port in pairs
        ]

    def _call(
        self,
        steps: _Steps,
        ports: Sequence[np.ndarray],
        batch: int,
        spent: int | None = None,
        values: Any = None,
    ) -> None:
        if not steps.count:
            return
        addresses = (ctypes.c_void_p * len(ports))(*map(arrays.address, ports))
        rest = (
            *self._constants,
            addresses,
            ctypes.c_int64(batch),
            None,
            threads.for_a_network(),
            ctypes.c_void_p(spent),
        )
        if values:
            status = self._library.convsmith_run_sized(ctypes.byref(steps), values, *rest)
        else:
            status = self._library.convsmith_run_steps(ctypes.byref(steps), *rest)
        if status:
            arena = values[steps.arena_bytes] if values else steps.arena_bytes
            require_memory(status, arena + steps.shared_bytes + threads.for_a_network() * steps.thread_bytes)

    def _table(self, role: str, own: Sequence[Step]) -> _Steps:
        program, steps = self.program, []
        for step, call in ((step, getattr(step, role)) for step in own):
            code = ctypes.cast(self._library_of(step)[call.entry.symbol], ctypes.c_void_p)
            function = Function(code, call.entry.shared_bytes, call.entry.thread_bytes)
            steps.append(_Step(function, len(call.operands), _numbers(call.operands)))
        table = (_Step * len(steps))(*steps)
        if role == "pack":
            return _Steps(table, None, 1, 0, 0, 1, 0, function.shared_bytes, function.thread_bytes)
        scratch = program.scratch_bytes(role)
        ports, sizing, failures = (
            (*program.inputs, *program.outputs),
            program.sizing,
            [(0, 0)] * bool(program.checks),
        )
        sizes = zip(sizing.bytes if sizing else map(program.run_bytes, ports), ports, strict=True)
        counts = len(steps), len(program.inputs), len(program.outputs) + len(failures), program.batch or 1
        described = _numbers([*((size, port.has_batch) for size, port in sizes), *failures])
        rest = _numbers([program.groups, [-1]]), program.room, program.limit
        return _Steps(table, described, *counts, (sizing or program).arena_bytes, *scratch, None, *rest)


def _release(array: Any) -> None:
    """Gives back the pages of a mapped file, which keeps their contents. Others are left alone."""
    if isinstance(array, mmap.mmap):
        array.madvise(mmap.MADV_DONTNEED)
    elif isinstance(array, np.memmap):
        _release(array.base)


def _numbers(rows: Sequence[Sequence[int]]) -> Any:
    flat = [number for row in rows for number in row]
    return (ctypes.c_int64 * len(flat))(*flat)

"""A network's program, loaded into this process with its weights packed."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.errors import ArgumentError
from . import arrays, threads
from .program import Program, Step
from .shim import Program as Function
from .shim import Shim, require_memory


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
    )


class Executable:
    def __init__(
        self, program: Program, shim: Shim, library_of: Callable[[Step], ctypes.CDLL], weights: np.ndarray
    ) -> None:
        self.program, self._library_of = program, library_of
        self._weights, self._packed = weights, arrays.empty((program.packed_bytes,), "uint8")
        self._constants = [ctypes.c_void_p(arrays.address(each)) for each in (self._weights, self._packed)]
        self._library, self._steps = shim.library, self._table("run")
        self._values = functools.lru_cache(maxsize=64)(self._calculated)
        self._call(self._table("pack"), [], 1)

    def output_shapes(self, shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """For one run of the steps, and for inputs of these shapes."""
        if not (sizing := self.program.sizing):
            return [port.shape for port in self.program.outputs]
        values = self._values(*shapes)
        return [tuple(values[place] for place in shape) for shape in sizing.shapes[len(shapes) :]]

    def run(self, ports: Sequence[np.ndarray], batch: int, spent: np.ndarray | None = None) -> None:
        """On plain arrays: the inputs, then the outputs. `spent` has each step's nanoseconds added to it."""
        shapes = (each.shape for each in ports[: len(self.program.inputs)])
        values = self._values(*shapes) if self.program.sizing else None
        self._call(self._steps, ports, batch, None if spent is None else arrays.address(spent), values)

    def _calculated(self, *shapes: tuple[int, ...]) -> Any:
        sizing, given = self.program.sizing, [_numbers([shape]) for shape in shapes]
        assert sizing
        values, pointers = (ctypes.c_int64 * len(sizing.instructions))(), map(ctypes.addressof, given)
        fault = self._library.convsmith_calculate(
            self._instructions, ctypes.c_int64(len(values)), (ctypes.c_void_p * len(given))(*pointers), values
        )
        if fault >= 0:
            named = (
                f"{port.name} has shape {shape}"
                for port, shape in zip(self.program.inputs, shapes, strict=True)
            )
            raise ArgumentError(f"{', '.join(named)}, but {sizing.faults[fault]}")
        return values

    @functools.cached_property
    def _instructions(self) -> Any:
        return self.program.sizing and _numbers(self.program.sizing.instructions)

    def _call(
        self,
        steps: _Steps,
        ports: Sequence[np.ndarray],
        batch: int,
        spent: int | None = None,
        values: Any = None,
    ) -> None:
        addresses = (ctypes.c_void_p * len(ports))(*map(arrays.address, ports))
        rest = *self._constants, addresses, ctypes.c_int64(batch), None, threads.count, ctypes.c_void_p(spent)
        if values:
            status = self._library.convsmith_run_sized(ctypes.byref(steps), values, *rest)
        else:
            status = self._library.convsmith_run_steps(ctypes.byref(steps), *rest)
        arena = values[steps.arena_bytes] if values else steps.arena_bytes
        require_memory(status, arena + steps.shared_bytes + threads.count * steps.thread_bytes)

    def _table(self, role: str) -> _Steps:
        program, steps = self.program, []
        for step, call in ((step, getattr(step, role)) for step in program.steps if getattr(step, role)):
            code = ctypes.cast(self._library_of(step)[call.entry.symbol], ctypes.c_void_p)
            function = Function(code, call.entry.shared_bytes, call.entry.thread_bytes)
            steps.append(_Step(function, len(call.operands), _numbers(call.operands)))
        table, scratch = (_Step * len(steps))(*steps), program.scratch_bytes(role)
        if role == "pack":
            return _Steps(table, None, len(steps), 0, 0, 1, 0, *scratch)
        ports, sizing = (*program.inputs, *program.outputs), program.sizing
        sizes = zip(sizing.bytes if sizing else [port.bytes for port in ports], ports, strict=True)
        counts = len(steps), len(program.inputs), len(program.outputs), program.batch or 1
        described = _numbers([(size, port.has_batch) for size, port in sizes])
        return _Steps(table, described, *counts, (sizing or program).arena_bytes, *scratch)


def _numbers(rows: Sequence[Sequence[int]]) -> Any:
    flat = [number for row in rows for number in row]
    return (ctypes.c_int64 * len(flat))(*flat)

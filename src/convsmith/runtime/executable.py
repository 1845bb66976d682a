"""A network's program, loaded into this process with its weights packed."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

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
    )


class Executable:
    def __init__(
        self, program: Program, shim: Shim, library_of: Callable[[Step], ctypes.CDLL], weights: np.ndarray
    ) -> None:
        self.program, self._library_of = program, library_of
        self._weights, self._packed = weights, arrays.empty((program.packed_bytes,), "uint8")
        self._constants = arrays.address(self._weights), arrays.address(self._packed)
        self._function = shim.library.convsmith_run_steps
        pointer = ctypes.c_void_p
        self._function.argtypes = (*[pointer] * 4, ctypes.c_int64, pointer, ctypes.c_int, pointer)
        self._steps = self._table("run")
        self._call(self._table("pack"), [], 1)

    @property
    def workspace_bytes(self) -> int:
        return _workspace_bytes(self._steps)

    def run(self, ports: Sequence[np.ndarray], batch: int, spent: np.ndarray | None = None) -> None:
        """On plain arrays: the inputs, then the outputs. `spent` has each step's nanoseconds added to it."""
        self._call(self._steps, ports, batch, None if spent is None else arrays.address(spent))

    def _call(self, steps: _Steps, ports: Sequence[np.ndarray], batch: int, spent: int | None = None) -> None:
        addresses = (ctypes.c_void_p * len(ports))(*map(arrays.address, ports))
        status = self._function(
            ctypes.byref(steps), *self._constants, addresses, batch, None, threads.count, spent
        )
        require_memory(status, _workspace_bytes(steps))

    def _table(self, role: str) -> _Steps:
        program, steps = self.program, []
        for step, call in ((step, getattr(step, role)) for step in program.steps if getattr(step, role)):
            code = ctypes.cast(self._library_of(step)[call.entry.symbol], ctypes.c_void_p)
            function = Function(code, call.entry.shared_bytes, call.entry.thread_bytes)
            steps.append(_Step(function, len(call.operands), _numbers(call.operands)))
        table, scratch = (_Step * len(steps))(*steps), program.scratch_bytes(role)
        if role == "pack":
            return _Steps(table, None, len(steps), 0, 0, 1, 0, *scratch)
        ports = _numbers([(port.bytes, port.has_batch) for port in (*program.inputs, *program.outputs)])
        counts = len(steps), len(program.inputs), len(program.outputs), program.batch or 1
        return _Steps(table, ports, *counts, program.arena_bytes, *scratch)


def _numbers(pairs: Sequence[tuple[int, int]]) -> Any:
    return (ctypes.c_int64 * (2 * len(pairs)))(*(number for pair in pairs for number in pair))


def _workspace_bytes(steps: _Steps) -> int:
    return int(steps.arena_bytes + steps.shared_bytes + threads.count * steps.thread_bytes)

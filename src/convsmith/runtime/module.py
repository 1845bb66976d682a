"""A built kernel's code, loaded into this process."""

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from . import arrays, shim, threads
from .artefact import Artefact

WORTH_THREADS = 50_000  # operations; fewer take less time than it does to start the threads

ArraySpec = tuple[tuple[int, ...], str]
QuickCall = Callable[[object, object, object, int], int]  # (first, other, out, threads); 0 if it ran


class Module:
    def __init__(self, artefact: Artefact, library: ctypes.CDLL, runner: shim.Shim) -> None:
        self.shim = runner
        self._most_threads = threads.MAX_THREADS if artefact.problem.flops > WORTH_THREADS else 1
        self.programs = {
            role: shim.Program(
                ctypes.cast(library[entry.symbol], ctypes.c_void_p),
                entry.phases,
                entry.shared_bytes,
                entry.thread_bytes,
                artefact.problem.batch,
            )
            for role, entry in artefact.entries.items()
        }

    def run(self, role: str, operands: Sequence[np.ndarray | None]) -> None:
        """`operands` are the first, second, extra and out arrays, already checked and plain."""
        self.prepared(role, operands)()

    def prepared(self, role: str, operands: Sequence[np.ndarray | None]) -> Callable[[], None]:
        """The caller keeps the operands alive."""
        data = [0 if array is None else arrays.address(array) for array in operands]
        return functools.partial(self.shim.run, self.programs[role], data, threads.count)

    def quick_call(self, operands: Sequence[ArraySpec | np.ndarray | None]) -> QuickCall:
        """The shim's quick path to "run". Each operand is expected at the call, bound for good, or absent."""
        call = shim.Call(
            self.programs["run"], id(np.ndarray), id(None), object.__basicsize__, self._most_threads
        )
        for slot, operand in zip(call.operands, operands, strict=True):
            if isinstance(operand, np.ndarray):
                slot.bound = arrays.address(operand)
            elif operand is not None:
                shape, dtype = operand[0], np.dtype(operand[1])
                slot.dtype, slot.bytes, slot.rank = (
                    id(dtype),
                    int(np.prod(shape)) * dtype.itemsize,
                    len(shape),
                )
                slot.shape[: len(shape)] = shape
        self.shim.reserve(call.program, threads.count)
        quick = functools.partial(self.shim.call, ctypes.addressof(call))
        vars(quick)["keeps_alive"] = call, operands
        return quick

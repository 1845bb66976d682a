"""A built CPU kernel's code, loaded into this process."""

import ctypes
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.errors import ArgumentTypeError
from . import arrays, shim, threads
from .arrays import Array
from .artefact import Artefact, Entry
from .module import ArraySpec, Module, QuickCall

WORTH_THREADS = 50_000  # operations; fewer take less time than it does to start the threads


class CpuModule(Module):
    def __init__(self, artefact: Artefact, library: ctypes.CDLL, runner: shim.Shim) -> None:
        self.shim, self._packed_bytes = runner, artefact.packed_bytes
        problem = artefact.problem
        self._most_threads = (
            threads.MAX_THREADS if problem.flops > WORTH_THREADS or problem._is_dynamic else 1
        )
        self._takes_any_batch = artefact.takes_any_batch and problem.direction != "backward_weight"
        self._sizes = [axis.size for axis in problem._axes]
        self.programs = {
            role: shim.Program(
                ctypes.cast(library[entry.symbol], ctypes.c_void_p), entry.shared_bytes, entry.thread_bytes
            )
            for role, entry in artefact.entries.items()
            if isinstance(entry, Entry)
        }

    def pack(self, w: Array, parameters: Array, *, keep: bool) -> np.ndarray:
        packed = arrays.empty((self._packed_bytes,), "uint8")
        self.run("pack", (w, parameters, packed))
        return packed

    def run(self, role: str, operands: Sequence[Any], sizes: Sequence[int] = ()) -> None:
        if not all(isinstance(each, np.ndarray) for each in operands):
            raise ArgumentTypeError("an array is on a GPU, but the target is a CPU; pass a GPU's as target=")
        plain = [arrays.plain(each) for each in operands]
        self.run_at(role, [arrays.address(each) for each in plain], [len(plain[0]), *sizes])
        if plain[-1] is not operands[-1]:
            operands[-1][...] = plain[-1]

    def run_at(self, role: str, addresses: list[int], extents: Sequence[int]) -> None:
        self.shim.run(self.programs[role], addresses, extents, threads.count)

    def stopwatch(self, operands: Sequence[Any]) -> Callable[[], float]:
        addresses, count = [arrays.address(each) for each in operands], min(threads.count, self._most_threads)
        run = functools.partial(
            self.shim.run, self.programs["run"], addresses, [len(operands[0]), *self._sizes], count
        )

        def timed(_alive: object = operands) -> float:
            start = time.perf_counter()
            run()
            return time.perf_counter() - start

        return timed

    def quick_call(self, operands: Sequence[ArraySpec | np.ndarray], sizes: Sequence[int] = ()) -> QuickCall:
        call = shim.Call(
            self.programs["run"],
            id(np.ndarray),
            id(None),
            object.__basicsize__,
            self._most_threads,
            self._takes_any_batch,
            len(operands),
        )
        call.extents[: 1 + len(sizes)] = operands[0][0][0], *sizes
        for slot, operand in zip(call.operands, operands, strict=False):
            if isinstance(operand, np.ndarray):
                slot.bound = arrays.address(operand)
            else:
                shape, dtype = operand[0], np.dtype(operand[1])
                slot.dtype, slot.row_bytes, slot.rank = (
                    id(dtype),
                    int(np.prod(shape[1:])) * dtype.itemsize,
                    len(shape),
                )
                slot.shape[: len(shape)] = shape
        self.shim.reserve(call.program.workspace_bytes(threads.count))
        quick = functools.partial(self.shim.call, ctypes.addressof(call))
        vars(quick)["keeps_alive"] = call, operands
        return quick

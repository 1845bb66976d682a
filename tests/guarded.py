"""Runs a kernel with every buffer between unreadable pages, so that one stray access is a crash."""

import ctypes
import mmap

import numpy as np

from convsmith.runtime.kernel import parameters_for

PAGE = mmap.PAGESIZE
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def fenced(array, at_end):
    """A copy that touches the page after it, or the one before."""
    room = -(-array.nbytes // PAGE) * PAGE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE), np.uint8)
    for start in (0, PAGE + room):
        assert _protect(memory.ctypes.data + start, PAGE, 0) == 0
    start = PAGE + (room - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run(kernel, case, threads, at_end):
    """The result, computed in workspace and packed weights that start out as NaN."""
    module, artefact, options = kernel._module, kernel._artefact, case.options

    def call(role, *operands):
        workspace = fenced(
            np.full(artefact.entries[role].workspace_bytes(threads) + 64, 255, np.uint8), at_end
        )
        copies = [None if array is None else fenced(array, at_end) for array in operands]
        data = [0 if array is None else array.ctypes.data for array in copies]
        module.shim.run(module.programs[role], data, threads, workspace.ctypes.data + 64 * at_end)
        return copies[-1].copy()

    if case.problem.direction == "backward_weight":
        return call("run", case.first, case.second, np.array([1, 0], "float32"), case.empty_result())
    parameters = parameters_for(case.problem, options["bias"], options.get("quant"))
    packed = call("pack", case.second, parameters, None, np.full(artefact.packed_bytes, 255, np.uint8))
    return call("run", case.first, packed, options.get("residual"), case.empty_result())

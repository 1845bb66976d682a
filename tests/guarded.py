"""Runs a kernel with every buffer between unreadable pages, so that one stray access is a crash."""

import ctypes
import itertools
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


def on_threads(threads):
    """The runtime's own."""

    def call(module, role, operands, extents, workspace):
        module.shim.run(module.programs[role], operands, extents, threads, workspace)

    return threads, call


def shuffled(threads, rng):
    """One range of tasks at a time, in any order, each on the scratch memory of any of the threads."""

    def call(module, role, operands, extents, workspace):
        program = module.programs[role]
        for phase, count in enumerate(task_counts(program, extents)):
            known = [new_progress() for _ in range(threads)]
            cuts = sorted({0, count, *(rng.randrange(count + 1) for _ in range(4 * threads - 4))})
            for first, last in rng.sample(list(itertools.pairwise(cuts)), len(cuts) - 1):
                thread = rng.randrange(threads)
                where = workspace, workspace + program.workspace_bytes(thread)
                _run_tasks(program, operands, extents, *where, phase, first, last, progress=known[thread])

    return threads, call


def new_progress():
    return (ctypes.c_int64 * 5)(-1, 1, 0, -1, 1)


def task_counts(program, extents):
    counts = (_run_tasks(program, [0] * 8, extents, 0, 0, phase, 0, 0) for phase in itertools.count())
    return list(itertools.takewhile(lambda count: count >= 0, counts))


def _run_tasks(program, operands, extents, *numbers, progress=None):
    function = ctypes.CFUNCTYPE(ctypes.c_int32)(program.function)
    progress = progress or new_progress()
    lists = (ctypes.c_void_p * len(operands))(*operands), (ctypes.c_int64 * 4)(*extents)
    function(*lists, *map(ctypes.c_int64, numbers), progress)
    return progress[0]


def run(kernel, case, way, at_end):
    """The result, computed in workspace and packed weights that start out as NaN."""
    module, artefact, options, (threads, execute) = kernel._module, kernel._artefact, case.options, way

    def call(role, *operands):
        workspace = fenced(
            np.full(artefact.entries[role].workspace_bytes(threads) + 64, 255, np.uint8), at_end
        )
        copies = [fenced(array, at_end) for array in operands if array is not None]
        data = [array.ctypes.data for array in copies]
        execute(
            module,
            role,
            data,
            [case.problem.batch, *(axis.size for axis in case.problem._axes)],
            workspace.ctypes.data + 64 * at_end,
        )
        return copies[-1].copy()

    if case.problem.direction == "backward_weight":
        return call("run", case.first, case.second, np.array([1, 0], "float32"), case.empty_result())
    parameters = parameters_for(case.problem, options["bias"], options.get("quant"))
    packed = call("pack", case.second, parameters, np.full(artefact.packed_bytes, 255, np.uint8))
    return call("run", case.first, packed, options.get("residual"), case.empty_result())

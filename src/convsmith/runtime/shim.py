"""Builds shim.c once, and mirrors its structures for ctypes."""

import ctypes
import functools
import hashlib
import platform
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from ..core.errors import BuildError, Error
from ..core.storage import cache_folder, draft_beside
from .toolchain import link

SOURCE = Path(__file__).with_name("shim.c")
LINK_FLAGS = ("-Wl,-Bsymbolic", "-Wl,-z,noexecstack")
OK, NEEDS_CONVERSION, NO_MEMORY = range(3)


class Program(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        *(
            (name, ctypes.c_int64)
            for name in ("phases", "shared_bytes", "thread_bytes", "batch", "x_step", "out_step")
        ),
    )


class Operand(ctypes.Structure):
    _fields_ = (
        ("dtype", ctypes.c_void_p),
        ("bound", ctypes.c_void_p),
        ("row_bytes", ctypes.c_int64),
        ("rank", ctypes.c_int64),
        ("shape", ctypes.c_ssize_t * 6),
    )


class Call(ctypes.Structure):
    _fields_ = (
        ("program", Program),
        ("ndarray_type", ctypes.c_void_p),
        ("none", ctypes.c_void_p),
        ("header_bytes", ctypes.c_int64),
        ("most_threads", ctypes.c_int64),
        ("takes_any_batch", ctypes.c_int64),
        ("operands", Operand * 4),
    )


class Shim:
    """The shim's functions in one library: its own, or an export. ctypes releases the GIL around each."""

    def __init__(self, path: Path | str) -> None:
        inherited_pool = _may_have_inherited_a_pool()
        self.library = ctypes.CDLL(str(path))
        if inherited_pool:
            self.library.convsmith_use_one_thread()
        self.call = self.library.convsmith_call
        self.call.argtypes = (ctypes.c_void_p, *[ctypes.py_object] * 3, ctypes.c_int)

    def reserve(self, program: Program, threads: int) -> None:
        _require_memory(self.library.convsmith_reserve(ctypes.byref(program), threads), program, threads)

    def run(self, program: Program, data: Sequence[int], threads: int, workspace: int | None = None) -> None:
        pointers = (ctypes.c_void_p * 4)(*data)
        status = self.library.convsmith_run(
            ctypes.byref(program), pointers, ctypes.c_void_p(workspace), threads
        )
        _require_memory(status, program, threads)


def with_openmp(build: Callable[..., None]) -> tuple[str, ...]:
    """Calls `build` with the flags for threads, and returns those that worked."""
    try:
        build("-pthread", "-fopenmp")
        return "-pthread", "-fopenmp"
    except BuildError:
        build("-pthread")
        warnings.warn("the C compiler has no OpenMP, so kernels will run on one thread", stacklevel=2)
        return ("-pthread",)


@functools.cache
def own_shim() -> Shim:
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]
    path = cache_folder() / f"shim-{platform.machine()}-{digest}.so"
    checksum = path.with_suffix(".sha256")
    if not (path.exists() and checksum.exists() and checksum.read_bytes() == file_digest(path).encode()):
        with draft_beside(path) as draft:
            with_openmp(functools.partial(link, [SOURCE], draft / path.name, *LINK_FLAGS))
            (draft / checksum.name).write_text(file_digest(draft / path.name))
            for built in (path, checksum):
                (draft / built.name).replace(built)
    return Shim(path)


def file_digest(path: Path) -> str:
    """Libraries are checked before they are loaded, since loading a cut one ends in SIGBUS."""
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _require_memory(status: int, program: Program, threads: int) -> None:
    if status == NO_MEMORY:
        needed = program.shared_bytes + threads * program.thread_bytes
        raise Error(f"out of memory for {needed} bytes of workspace; try workspace_limit=")


_pool_is_guarded = False  # a shim was loaded in time to retire OpenMP's pool before any fork


def _may_have_inherited_a_pool() -> bool:
    """Whether this is a forked child whose parent may have started OpenMP threads; using those hangs."""
    global _pool_is_guarded
    if not _pool_is_guarded:
        try:
            flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
            forked_without_exec = flags & 0x40
            if forked_without_exec and b"libgomp" in Path("/proc/self/maps").read_bytes():
                return True
        except OSError:
            pass
    _pool_is_guarded = True
    return False

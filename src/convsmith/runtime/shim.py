"""Builds the runtime in c/ once, and mirrors its structures for ctypes."""

import ctypes
import functools
import hashlib
import os
import platform
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import Error, SetupError
from ..core.storage import cache_entry, draft_beside, is_noexec, to_rewrite
from .toolchain import link

SOURCE = Path(__file__).with_name("c") / "python.c"
LINK_FLAGS = ("-Wl,-Bsymbolic", "-Wl,-z,noexecstack", "-pthread")
PREBUILT = "_CONVSMITH_SHIM"  # how a kit, which has no compiler, names its own to its worker
OK, NEEDS_CONVERSION, NO_MEMORY = range(3)


class Program(ctypes.Structure):
    _fields_ = (
        ("function", ctypes.c_void_p),
        ("shared_bytes", ctypes.c_int64),
        ("thread_bytes", ctypes.c_int64),
    )

    def workspace_bytes(self, threads: int) -> int:
        return int(self.shared_bytes + threads * self.thread_bytes)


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
        ("count", ctypes.c_int64),
        ("operands", Operand * 4),
        ("extents", ctypes.c_int64 * 4),
    )


class Shim:
    """The shim's functions in one library: its own, or an export. ctypes releases the GIL around each."""

    def __init__(self, path: Path | str) -> None:
        self.library = load_library(Path(path))
        self.call = self.library.convsmith_call
        self.call.argtypes = (ctypes.c_void_p, *[ctypes.py_object] * 3, ctypes.c_int)

    def reserve(self, size: int) -> None:
        require_memory(self.library.convsmith_reserve(ctypes.c_size_t(size)), size)

    def run(
        self,
        program: Program,
        operands: Sequence[int],
        extents: Sequence[int],
        threads: int,
        workspace: int | None = None,
    ) -> None:
        lists = (ctypes.c_void_p * len(operands))(*operands), (ctypes.c_int64 * len(extents))(*extents)
        status = self.library.convsmith_run(
            ctypes.byref(program), *lists, ctypes.c_void_p(workspace), threads
        )
        require_memory(status, program.workspace_bytes(threads))


@functools.cache
def own_shim() -> Shim:
    shim = Shim(os.environ.get(PREBUILT) or built_shim())
    shim.library.convsmith_fingerprint.restype = ctypes.c_uint64
    return shim


def built_shim() -> Path:
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(SOURCE.parent.glob("*.c")))))
    path = cache_entry(f"shim-{platform.machine()}-{digest.hexdigest()[:16]}.so")
    checksum = path.with_suffix(".sha256")
    if not (path.exists() and checksum.exists() and checksum.read_bytes() == file_digest(path).encode()):
        path, checksum = to_rewrite(path), to_rewrite(checksum)
        with draft_beside(path) as draft:
            link([SOURCE], draft / path.name, *LINK_FLAGS)
            (draft / checksum.name).write_text(file_digest(draft / path.name))
            for built in (path, checksum):
                (draft / built.name).replace(built)
    return path


def load_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        if path.exists() and is_noexec(path):
            raise SetupError(
                f"can't run {path}, since its file system is mounted noexec; "
                "set CONVSMITH_CACHE to a folder where code may run, or move an export to one"
            ) from error
        raise SetupError(f"can't load {error}") from error


def file_digest(path: Path) -> str:
    """Libraries are checked before they are loaded, since loading a cut one ends in SIGBUS."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_memory(status: int, needed: int) -> None:
    if status == NO_MEMORY:
        raise Error(
            f"out of memory for {needed} bytes of workspace; fewer threads or a smaller input need less"
        )

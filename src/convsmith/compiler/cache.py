"""Built kernels on disk, one folder each, keyed by the request and by convsmith's own source."""

import ctypes
import functools
import hashlib
import json
import os
import platform
import shutil
import threading
from dataclasses import asdict, dataclass
from pathlib import Path

import convsmith.ops
import convsmith.schedules
import convsmith.targets
from convsmith.core.storage import cache_folder, draft_beside
from convsmith.runtime import shim, toolchain
from convsmith.runtime.artefact import Artefact
from convsmith.runtime.cpu_module import CpuModule
from convsmith.runtime.gpu.module import GpuModule
from convsmith.runtime.module import Module

from .installation import PINS
from .request import Request

FORMAT = 2
CODE, LIBRARY, DESCRIPTION = "kernel.o", "kernel.so", "kernel.json"

# TVM builds one kernel at a time, and a fork waits for it so that no child inherits half a build.
BUILD_LOCK = threading.RLock()
os.register_at_fork(
    before=BUILD_LOCK.acquire, after_in_parent=BUILD_LOCK.release, after_in_child=BUILD_LOCK.release
)


@dataclass(frozen=True)
class Built:
    artefact: Artefact
    folder: Path

    def load(self) -> Module:
        if not self.artefact.target.is_cpu:
            return GpuModule(self.artefact, (self.folder / CODE).read_bytes())
        return CpuModule(self.artefact, ctypes.CDLL(str(self.folder / LIBRARY)), shim.own_shim())


def folder_for(request: Request) -> Path:
    records = [(r.algorithm, r.algorithm_version, r.config) for r in request.records]
    choices = [request.algorithm, request.workspace_limit, request.fast_math, request.reproducible, records]
    key = json.dumps([FORMAT, source_digest(), str(request.problem), asdict(request.machine), choices])
    return cache_folder() / "kernels" / hashlib.sha256(key.encode()).hexdigest()[:32]


def find(folder: Path) -> Built | None:
    """None if the entry is missing or damaged."""
    try:
        stored = json.loads((folder / DESCRIPTION).read_text())
        digests = stored["files"].items()
        if stored["format"] == FORMAT and all(shim.file_digest(folder / name) == d for name, d in digests):
            return Built(Artefact.from_json(stored), folder)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return None


def store(folder: Path, artefact: Artefact, code: bytes) -> Built:
    """The entry appears whole or not at all. If two processes build it at once, the first one's stays."""
    with draft_beside(folder) as draft:
        (draft / CODE).write_bytes(code)
        if artefact.target.architecture == platform.machine():  # the linker knows no other
            toolchain.link([draft / CODE], draft / LIBRARY, "-nostdlib", "-Wl,-z,noexecstack")
        files = {path.name: shim.file_digest(path) for path in draft.iterdir()}
        (draft / DESCRIPTION).write_text(json.dumps({"format": FORMAT, **artefact.to_json(), "files": files}))
        if folder.exists() and not find(folder):
            shutil.rmtree(folder, ignore_errors=True)
        try:
            draft.rename(folder)
        except OSError:
            if not find(folder):
                raise
    return Built(artefact, folder)


@functools.cache
def source_digest() -> str:
    digest = hashlib.sha256(json.dumps(PINS).encode())
    packages = (convsmith.core, convsmith.ops, convsmith.schedules, convsmith.targets, convsmith.compiler)
    for package in packages:
        for path in sorted(Path(str(package.__file__)).parent.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()

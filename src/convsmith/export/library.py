"""An export, opened from Python."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from convsmith.core.errors import ArgumentError, Error, MissingKernelError, SetupError
from convsmith.core.hardware import Target
from convsmith.core.problem import Problem
from convsmith.runtime.artefact import Artefact
from convsmith.runtime.cpu_module import CpuModule
from convsmith.runtime.gpu.module import GpuModule
from convsmith.runtime.kernel import Kernel, make_kernel
from convsmith.runtime.shim import Shim
from convsmith.runtime.targets import AnyTarget, find_target

from .manifest import Exported, Manifest

_opened: dict[str, Shim] = {}  # by checksum


class Library(Mapping[Problem, Kernel]):
    """Maps each problem to its kernel. A problem's name, or its descriptor, finds it too."""

    def __init__(self, folder: Path, target: str | None = None) -> None:
        manifest = Manifest.read(folder)
        chosen = _choose_target(manifest, target)
        listed = [kernel for kernel in manifest.kernels if kernel.artefact.target.name == chosen.name]
        paths = {name: manifest.intact(folder, name) for name in {kernel.code for kernel in listed}}
        self._kernels: dict[Problem, Kernel] = {}
        self._named: dict[str, list[Kernel]] = {}
        for exported in listed:
            kernel = _kernel(exported, chosen, paths[exported.code], manifest.files[exported.code])
            self._kernels[kernel.problem] = kernel
            for name in exported.names:
                self._named.setdefault(name, []).append(kernel)
        flexible = [kernel for kernel in self._kernels.values() if kernel._artefact.takes_any_batch]
        self._by_image = {kernel.problem._with(batch=0): kernel for kernel in reversed(flexible)}

    def __getitem__(self, key: Problem | str) -> Kernel:
        if isinstance(key, str) and key in self._named:
            if len(self._named[key]) > 1:
                raise MissingKernelError(
                    f"{len(self._named[key])} kernels are named {key!r}; look it up by Problem"
                )
            return self._named[key][0]
        try:
            problem = Problem.parse(str(key))  # it may be another copy of the class
            return self._kernels.get(problem) or self._by_image[problem._with(batch=0)]
        except (KeyError, Error):
            held = ", ".join(repr(p.name or str(p)) for p in itertools.islice(self, 8))
            raise MissingKernelError(f"the library has no kernel for {key!r}; it holds {held}") from None

    def __iter__(self) -> Iterator[Problem]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)


def _choose_target(manifest: Manifest, name: str | None) -> AnyTarget:
    """The best that runs here; if none does, its kernels say why when they are called."""
    held = {kernel.artefact.target.name: kernel.artefact.target for kernel in manifest.kernels}
    if not held:
        raise ArgumentError("the manifest lists no kernels; export it again")
    if name is None:
        return next((target for target in held.values() if not target.missing()), [*held.values()][-1])
    asked = find_target(name)
    if asked.name not in held:
        raise ArgumentError(f"target is {name!r}, but the library holds {', '.join(held)}")
    return held[asked.name] if isinstance(asked, Target) else asked


def _kernel(exported: Exported, target: AnyTarget, path: Path, checksum: str) -> Kernel:
    """The code is read now, so that a later export to the same folder can't change it."""
    problem = exported.artefact.problem._named(next(iter(exported.names), None))
    artefact = dataclasses.replace(exported.artefact, problem=problem, target=target)
    if isinstance(target, Target):
        shim = None if target.missing() else _open(path, checksum)
        return make_kernel(artefact, functools.partial(_cpu_module, artefact, shim), _no_source)
    code = path.read_bytes()
    source = code.decode if target.api == "opencl" else _no_source
    return make_kernel(artefact, functools.partial(GpuModule, artefact, code), source)


def _cpu_module(artefact: Artefact, shim: Shim | None) -> CpuModule:
    assert shim  # a kernel checks its target before it asks
    return CpuModule(artefact, shim.library, shim)


def _open(path: Path, checksum: str) -> Shim:
    if checksum not in _opened:
        # The loader remembers libraries by how their path was spelled, and would return a replaced one.
        spelling = f"{path.parent}/{'./' * len(_opened)}{path.name}"
        try:
            _opened[checksum] = Shim(spelling)
        except OSError as error:
            raise SetupError(f"can't load {path}: {error}") from error
    return _opened[checksum]


def _no_source() -> str:
    raise ArgumentError("an export holds only compiled code; use compile(kernel.problem).source()")

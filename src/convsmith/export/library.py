"""An export, opened from Python."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from convsmith.core.errors import ArgumentError, MissingKernelError, SetupError
from convsmith.core.problem import Problem
from convsmith.runtime.kernel import Kernel, make_kernel
from convsmith.runtime.module import Module
from convsmith.runtime.shim import Shim, file_digest

from .manifest import LIBRARY, Exported, Manifest

_opened: dict[str, Shim] = {}  # by checksum


class Library(Mapping[Problem, Kernel]):
    """Maps each problem to its kernel. A problem's name, or its descriptor, finds it too."""

    def __init__(self, folder: Path) -> None:
        manifest, path = Manifest.read(folder), folder.absolute() / LIBRARY
        if not path.is_file() or file_digest(path) != manifest.library_sha256:
            raise ArgumentError(f"{path} is missing, or is not the library that its manifest describes")
        self._shim = None
        if any(not kernel.artefact.target.missing() for kernel in manifest.kernels):
            self._shim = _open(path, manifest.library_sha256)
        self._kernels: dict[Problem, Kernel] = {}
        self._named: dict[str, list[Kernel]] = {}
        for exported in manifest.kernels:
            kernel = self._kernel(exported)
            self._kernels[kernel.problem] = kernel
            for name in exported.names:
                self._named.setdefault(name, []).append(kernel)

    def __getitem__(self, key: Problem | str) -> Kernel:
        if isinstance(key, str) and key in self._named:
            if len(self._named[key]) > 1:
                raise MissingKernelError(
                    f"{len(self._named[key])} kernels are named {key!r}; look it up by Problem"
                )
            return self._named[key][0]
        try:
            return self._kernels[Problem.parse(key) if isinstance(key, str) else key]
        except (KeyError, TypeError, ArgumentError):
            held = ", ".join(repr(p.name or str(p)) for p in itertools.islice(self, 8))
            raise MissingKernelError(f"the library has no kernel for {key!r}; it holds {held}") from None

    def __iter__(self) -> Iterator[Problem]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def _kernel(self, exported: Exported) -> Kernel:
        problem = exported.artefact.problem._named(next(iter(exported.names), None))
        artefact = dataclasses.replace(exported.artefact, problem=problem)
        return make_kernel(artefact, functools.partial(self._module, exported), _no_source)

    def _module(self, exported: Exported) -> Module:
        assert self._shim  # a kernel checks its target before it asks
        return Module(exported.artefact, self._shim.library, self._shim)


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
    raise ArgumentError("an export holds no assembly; use compile(kernel.problem).source()")

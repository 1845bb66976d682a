"""Checks the installed TVM before importing it, because a wrong one crashes instead of failing."""

import functools
import importlib
import sys
import threading
from importlib import metadata

from ..core.errors import SetupError

PINS = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}


@functools.cache
def require_tvm() -> None:
    for package, wanted in PINS.items():
        try:
            found = metadata.version(package)
        except metadata.PackageNotFoundError:
            found = "none"
        if found != wanted:
            raise SetupError(
                f"building kernels needs {package} {wanted}, but {found} is installed; "
                f"run `pip install {package}=={wanted}`"
            )


@functools.cache
def import_tvm() -> None:
    """TVM imports PyTorch wherever that is installed, which would triple the time of a first build."""
    require_tvm()
    sys.meta_path.insert(0, hider := _TorchHider())
    try:
        importlib.import_module("tvm")
    finally:
        sys.meta_path.remove(hider)


class _TorchHider:
    """Hides PyTorch from this thread alone, and only if the program has not imported it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch" and threading.get_ident() == self._thread:
            raise ModuleNotFoundError("convsmith hides torch while it imports TVM", name=name)

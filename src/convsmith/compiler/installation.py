"""Checks the installed TVM before importing it, because a wrong one crashes instead of failing."""

import functools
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

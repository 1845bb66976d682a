"""An export's own Python loader: a copy of the part of convsmith that needs only NumPy."""

import hashlib
import re
import zipfile
from pathlib import Path

import convsmith.core
import convsmith.ops

_HOME = Path(str(convsmith.core.__file__)).parent.parent
_WHOLE_PACKAGES = ("core", "runtime", "runtime/gpu")
_MODULES = ("export/library", "export/manifest")
_FOR_GPU_CHECKS = (
    "bench/on_device",
    "bench/peer_torch",
    "compiler/checking",
    "ops/reference",
    "tuning/timing",
)

_LOADER = '''"""Calls the kernels of this folder. It needs only NumPy, and for OpenCL pyopencl.

    import {name}
    kernel = {name}.load()["a problem's name or descriptor"]
    y = kernel(x, w)
"""

import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
sys.path.append(str(FOLDER / "{package}.zip"))

from {package}.core.errors import Error
from {package}.core.problem import Problem
from {package}.core.quant import Quant
from {package}.export.library import Library
from {package}.runtime.threads import get_num_threads, set_num_threads

__all__ = ["Error", "Problem", "Quant", "get_num_threads", "load", "set_num_threads"]


def load(*, target=None):
    """Maps problems, and their names, to kernels."""
    return Library(FOLDER, target)
'''

_GPU_CHECK = '''"""Checks each kernel here on the GPU, and times it beside cuDNN if PyTorch is there."""

import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
sys.path.append(str(FOLDER / "{package}.zip"))

from {package}.bench.on_device import main

sys.exit(main(FOLDER))
'''


def write(folder: Path, name: str, for_gpu: bool) -> None:
    paths = [
        path.relative_to(_HOME) for part in _WHOLE_PACKAGES for path in sorted((_HOME / part).glob("*.py"))
    ]
    paths += [Path(f"{module}.py") for module in _MODULES + _FOR_GPU_CHECKS * for_gpu]
    texts = {parent / "__init__.py": "" for path in paths for parent in path.parents}
    texts |= {path: _source(path).read_text() for path in paths}
    # Named by its content, so that exports of different releases can live in one process.
    package = f"convsmith_{hashlib.sha256(repr(texts).encode()).hexdigest()[:12]}"
    with zipfile.ZipFile(folder / f"{package}.zip", "w") as archive:
        for path, text in texts.items():
            renamed = re.sub(r"^from convsmith\.", f"from {package}.", text, flags=re.MULTILINE)
            archive.writestr(zipfile.ZipInfo(f"{package}/{path}"), renamed, zipfile.ZIP_DEFLATED)
    (folder / f"{name}.py").write_text(_LOADER.format(name=name, package=package))
    if for_gpu:
        (folder / "check_gpu.py").write_text(_GPU_CHECK.format(package=package))


def _source(path: Path) -> Path:
    """In a checkout, ops/ lies outside the package's folder."""
    return Path(str(convsmith.ops.__file__)).parent / path.name if path.parts[0] == "ops" else _HOME / path

"""CUDA source to a fat binary. nvcc needs no GPU."""

import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from convsmith.core.errors import BuildError, SetupError


def find_nvcc() -> str:
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or []
    chosen = [f"{os.environ['CUDA_HOME']}/bin"] if os.environ.get("CUDA_HOME") else []
    usual = ["/usr/local/cuda/bin", *(str(folder) for root in roots for folder in Path(root).glob("cu*/bin"))]
    if found := shutil.which("nvcc", path=os.pathsep.join([*chosen, *os.get_exec_path(), *usual])):
        return found
    raise SetupError(
        "building CUDA kernels needs nvcc; install the CUDA toolkit and put it on PATH or in CUDA_HOME, "
        "or run `pip install 'convsmith[cuda]'`"
    )


def fat_binary(source: str, sm: int) -> bytes:
    """Machine code for `sm`, and PTX that the driver compiles for newer devices."""
    with tempfile.TemporaryDirectory(prefix="convsmith-") as folder:
        given, built = Path(folder, "kernel.cu"), Path(folder, "kernel.fatbin")
        given.write_text(source)
        code = f"arch=compute_{sm},code=[sm_{sm},compute_{sm}]"
        command = [find_nvcc(), "--fatbin", "-w", "--generate-code", code, "-o", str(built), str(given)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise BuildError(f"nvcc failed: {(done.stderr or done.stdout).strip()[:600]}")
        return built.read_bytes()

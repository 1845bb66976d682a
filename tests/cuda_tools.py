"""What NVIDIA's compiler and disassembler say of CUDA source."""

import subprocess
import sys
from pathlib import Path


def ptxas_report(nvcc, source, sm, folder):
    (folder / "kernels.cu").write_text(source)
    command = [nvcc, "--cubin", f"-arch=sm_{sm}", "-Xptxas", "-v", "-w", "kernels.cu"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


def joined(sources):
    """One file compiles much faster than many."""
    distinct = list(dict.fromkeys(sources))
    return distinct[0] + "".join(each[each.index('extern "C"') :] for each in distinct[1:])


def disassembled(nvcc, missing, folder):
    """What `ptxas_report` built there."""
    folders = [Path(nvcc).parent, *Path(sys.prefix).glob("lib/*/site-packages/nvidia/cu*/bin")]
    reader = next((f / "nvdisasm" for f in folders if (f / "nvdisasm").exists()), None) or missing("nvdisasm")
    return subprocess.run(
        [reader, "-c", folder / "kernels.cubin"], capture_output=True, text=True, check=True
    ).stdout


def code_of(sass, symbol):
    return "".join(part for part in sass.split("\t.section\t") if part.startswith(f".text.{symbol}"))

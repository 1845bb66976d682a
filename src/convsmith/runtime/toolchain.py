"""The C compiler, which links kernels and builds the shim."""

import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import BuildError, SetupError

NATIVE = platform.machine()


def c_compiler(architecture: str = NATIVE) -> list[str]:
    if architecture != NATIVE:
        return [_cross_tool("gcc", architecture)]
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    found = f"CC names {named[0]!r}, which was not found" if named else "no cc, gcc or clang is on PATH"
    raise SetupError(f"convsmith needs a C compiler to link kernels, but {found}; install gcc or set CC")


def _cross_tool(name: str, architecture: str) -> str:
    if not shutil.which(tool := f"{architecture}-linux-gnu-{name}"):
        package = f"gcc-{architecture.replace('_', '-')}-linux-gnu"
        raise SetupError(f"an export for {architecture} needs {tool}; on Debian, install {package}")
    return tool


def link(inputs: Sequence[Path], library: Path, *flags: str, architecture: str = NATIVE) -> None:
    compile_to(library, "-shared", *inputs, *flags, architecture=architecture)


def compile_to(
    result: Path, *arguments: str | Path, folder: Path | None = None, architecture: str = NATIVE
) -> None:
    _run(
        [*c_compiler(architecture), "-fPIC", "-O2", *arguments, "-o", result],
        f"the C compiler failed on {result.name}",
        folder,
    )


def binutil(name: str, *arguments: str | Path, architecture: str = NATIVE) -> None:
    name = name if architecture == NATIVE else _cross_tool(name, architecture)
    if not shutil.which(name):
        raise SetupError(f"an export's static library needs {name}; install binutils")
    _run([name, *arguments], f"{name} failed")


def _run(command: Sequence[str | Path], failure: str, folder: Path | None = None) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BuildError(f"{failure}: {done.stderr.strip()[-600:]}")

"""The C compiler, which links kernels and builds the shim."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ..core.errors import BuildError, SetupError


def c_compiler() -> list[str]:
    named = shlex.split(os.environ.get("CC", ""))
    for command in [named] if named else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(command[0]):
            return command
    found = f"CC names {named[0]!r}, which was not found" if named else "no cc, gcc or clang is on PATH"
    raise SetupError(f"convsmith needs a C compiler to link kernels, but {found}; install gcc or set CC")


def link(inputs: Sequence[Path], library: Path, *flags: str) -> None:
    command = [*c_compiler(), "-shared", "-fPIC", "-O2", *map(str, inputs), "-o", str(library), *flags]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise BuildError(f"the C compiler failed on {library.name}: {done.stderr.strip()[-600:]}")

"""Makes one checked library of cached kernels, the very code that `compile` uses."""

import keyword
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from convsmith.compiler import cache, kernels
from convsmith.compiler.checking import random_case
from convsmith.compiler.request import Request
from convsmith.core.errors import ArgumentError
from convsmith.core.hardware import TARGETS, Target
from convsmith.core.problem import Problem
from convsmith.runtime.shim import file_digest
from convsmith.runtime.targets import AnyTarget

from . import c_example, c_library, python_loader
from .c_interface import Interface, identifiers
from .folder import replacing, require_usable
from .manifest import Exported, Manifest

USUAL_NAME, FORMATS = "kernels", ("c", "tvm")


def require_valid(targets: Sequence[AnyTarget], name: object, format: object) -> None:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise ArgumentError(f"name is {name!r}; expected a letter, then up to 63 letters, digits or _")
    if keyword.iskeyword(name) or name in (
        *sys.stdlib_module_names,
        "check_gpu",
        "convsmith",
        "numpy",
        "c",
        "m",
    ):
        raise ArgumentError(f"name is {name!r}, which Python or the linker has another use for")
    if format not in FORMATS:
        raise ArgumentError(f"format is {format!r}; expected {' or '.join(FORMATS)}")
    if not all(isinstance(target, Target) for target in targets) and (
        len(set(targets)) > 1 or format == "tvm"
    ):
        raise ArgumentError("several targets in one library, and the format tvm, are for CPU targets only")


def write(
    requests: Sequence[Request], folder: Path, name: str = USUAL_NAME, format: str = FORMATS[0]
) -> Path:
    if not requests:
        raise ArgumentError("there are no problems to export")
    targets = [request.machine.target for request in requests]
    require_valid(targets, name, format)
    require_usable(folder)
    on_cpu, order = isinstance(targets[0], Target), list(TARGETS)
    built = _checked_builds(
        sorted(requests, key=lambda r: order.index(r.machine.target.name) if on_cpu else 0), name
    )
    interface = Interface(name, [exported for _, exported in built])
    with replacing(folder) as draft:
        for code, exported in () if on_cpu else built:
            shutil.copyfile(code, draft / exported.code)
        c_library.write(draft, interface, [code for code, _ in built] * on_cpu, for_tvm=format == "tvm")
        (draft / "example.c").write_text(c_example.text(interface))
        python_loader.write(draft, name, not on_cpu)
        files = {path.name: file_digest(path) for path in sorted(draft.iterdir())}
        Manifest(files, [exported for _, exported in built]).write(draft)
    return folder


def _checked_builds(requests: Sequence[Request], name: str) -> list[tuple[Path, Exported]]:
    built: dict[tuple[Problem, str], tuple[Path, Exported]] = {}
    c_names = identifiers([request.problem for request in requests])
    for request in requests:
        problem, target = request.problem, request.machine.target
        if (problem, target.name) not in built:
            runnable = not target.missing()
            if runnable:
                random_case(problem).check(kernels.kernel_for(request), request.fast_math)
            entry, c_name = kernels.build(request), f"{name}_{c_names[problem]}"
            suffix = {"opencl": "cl", "cuda": "fatbin"}.get(target.architecture)
            code = f"{c_name}.{suffix}" if suffix else f"lib{name}.so"
            built[problem, target.name] = (
                entry.folder / cache.CODE,
                Exported(entry.artefact, [], runnable, code, c_name),
            )
        names = built[problem, target.name][1].names
        names += [problem.name] if problem.name and problem.name not in names else []
    return list(built.values())

"""Makes one checked library of cached kernels, the very code that `compile` uses."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from convsmith.compiler import cache, kernels
from convsmith.compiler.checking import random_case
from convsmith.compiler.request import Request
from convsmith.core.errors import ArgumentError
from convsmith.core.hardware import Target
from convsmith.core.problem import Problem
from convsmith.runtime.shim import file_digest, link_with_shim

from . import python_loader
from .folder import replacing, require_usable
from .manifest import Exported, Manifest

USUAL_NAME = "kernels"


def write(requests: Sequence[Request], folder: Path, name: str = USUAL_NAME) -> Path:
    if not requests:
        raise ArgumentError("there are no problems to export")
    require_usable(folder)
    built = _checked_builds(requests, name)
    on_cpu = isinstance(requests[0].machine.target, Target)
    with replacing(folder) as draft:
        if on_cpu:
            link_with_shim([code for code, _ in built], draft / f"lib{name}.so")
        else:
            for code, exported in built:
                shutil.copyfile(code, draft / exported.code)
        python_loader.write(draft, name, not on_cpu)
        files = {path.name: file_digest(path) for path in sorted(draft.iterdir())}
        Manifest(files, [exported for _, exported in built]).write(draft)
    return folder


def _checked_builds(requests: Sequence[Request], name: str) -> list[tuple[Path, Exported]]:
    built: dict[tuple[Problem, str], tuple[Path, Exported]] = {}
    for request in requests:
        problem, target = request.problem, request.machine.target
        if (problem, target.name) not in built:
            runnable = not target.missing()
            if runnable:
                random_case(problem).check(kernels.kernel_for(request), request.fast_math)
            entry = kernels.build(request)
            suffix = {"opencl": "cl", "cuda": "fatbin"}.get(target.architecture)
            code = f"{name}_{len(built)}.{suffix}" if suffix else f"lib{name}.so"
            built[problem, target.name] = (
                entry.folder / cache.CODE,
                Exported(entry.artefact, [], runnable, code),
            )
        names = built[problem, target.name][1].names
        names += [problem.name] if problem.name and problem.name not in names else []
    return list(built.values())

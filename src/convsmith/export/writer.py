"""Links cached kernels, the very objects that `compile` uses, into one checked library."""

from collections.abc import Sequence
from pathlib import Path

from convsmith.compiler import cache, kernels
from convsmith.compiler.checking import random_case
from convsmith.compiler.request import Request
from convsmith.core.errors import ArgumentError
from convsmith.core.problem import Problem
from convsmith.core.storage import draft_beside, writing
from convsmith.runtime.shim import file_digest, link_with_shim

from .manifest import LIBRARY, MANIFEST, Exported, Manifest, stored_manifest


def require_usable(folder: Path) -> None:
    with writing(folder):
        if folder.exists() and not (
            folder.is_dir() and (stored_manifest(folder) or not any(folder.iterdir()))
        ):
            raise ArgumentError(
                f"{folder} exists and is not a convsmith export; expected a new or empty folder"
            )


def write(requests: Sequence[Request], folder: Path) -> Path:
    if not requests:
        raise ArgumentError("there are no problems to export")
    require_usable(folder)
    built: dict[Problem, tuple[cache.Built, Exported]] = {}
    for request in requests:
        problem = request.problem
        if problem not in built:
            runnable = not request.machine.target.missing()
            if runnable:
                random_case(problem).check(kernels.kernel_for(request), request.fast_math)
            entry = kernels.build(request)
            built[problem] = entry, Exported(entry.artefact, [], runnable)
        names = built[problem][1].names
        names += [problem.name] if problem.name and problem.name not in names else []

    with draft_beside(folder.resolve()) as draft:
        link_with_shim([entry.folder / cache.OBJECT for entry, _ in built.values()], draft / LIBRARY)
        Manifest(file_digest(draft / LIBRARY), [exported for _, exported in built.values()]).write(draft)
        require_usable(folder)
        if folder.exists():  # whatever else the user keeps there stays
            for name in (LIBRARY, MANIFEST):
                (draft / name).replace(folder / name)
        else:
            draft.rename(folder.resolve())
    return folder

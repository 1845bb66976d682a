"""Planned networks on disk, so that a later process needs neither ONNX nor TVM."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convsmith.compiler import cache
from convsmith.compiler.eviction import note_use
from convsmith.core.storage import cache_entry, draft_beside, to_rewrite
from convsmith.runtime.executable import Executable
from convsmith.runtime.program import Program
from convsmith.runtime.shim import file_digest, load_library, own_shim

from .building import Builders, Weights
from .planning import Choices, Planner

PROGRAM, WEIGHTS = "program.json", "weights.bin"


class Planned(NamedTuple):
    program: Program
    weights: np.ndarray


def planned(identity: object, home: Path, choices: Choices, planner: Callable[[], Planner]) -> Planned:
    """`identity` stands for the model and its shapes, and `home` is the folder of its external weights."""
    sources = cache.source_digest(Path(__file__).parent, Path(__file__).parent.with_name("sources"))
    key = [cache.FORMAT, sources, identity, asdict(choices.machine), choices.fast_math, str(choices.records)]
    folder = cache_entry("networks", hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32])
    note_use(folder)
    if found := _find(folder, home, choices):
        return found
    plan, weights = planner(), Weights()
    with Builders() as builders:
        program = plan.program(choices, weights, builders)
    files = {os.path.relpath(path, home): file_digest(path) for path in plan.reading.files}
    with draft_beside(folder := to_rewrite(folder)) as draft:
        weights.block().tofile(draft / WEIGHTS)
        stored = {"program": program.to_json(), "files": files, "weights": file_digest(draft / WEIGHTS)}
        (draft / PROGRAM).write_text(json.dumps(stored | {"leaders": _leaders(program, choices)}))
        mapped = mapped_weights(draft / WEIGHTS)
        shutil.rmtree(folder, ignore_errors=True)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # else another process has just put the same there
                raise
    return Planned(program, mapped)


def mapped_weights(path: Path) -> np.ndarray:
    return np.memmap(path, "uint8", "r")


def executable(program: Program, weights: np.ndarray) -> Executable:
    """From the kernels in the cache."""
    program.target.require_runnable()
    libraries = {s.code: load_library(cache.kernel_folder(s.code) / cache.LIBRARY) for s in program.steps}
    return Executable(program, own_shim(), lambda step: libraries[step.code], weights)


def _find(folder: Path, home: Path, choices: Choices) -> Planned | None:
    """None if it is missing or damaged, or if the weights or the records have changed."""
    try:
        stored = json.loads((folder / PROGRAM).read_text())
        program = Program.from_json(stored["program"])
        digests = {home / name: digest for name, digest in stored["files"].items()} | {
            folder / WEIGHTS: stored["weights"]
        }
        is_current = stored["leaders"] == _leaders(program, choices)
        is_current = is_current and all(file_digest(path) == digest for path, digest in digests.items())
        if is_current and all(
            cache.description(cache.kernel_folder(code)) for code in {s.code for s in program.steps}
        ):
            return Planned(program, mapped_weights(folder / WEIGHTS))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    return None


def _leaders(program: Program, choices: Choices) -> dict[str, Any]:
    keys = {key for step in program.steps for key in step.keys}
    return {
        key: [[r.algorithm, r.algorithm_version, r.config] for r in choices.leaders(key)]
        for key in sorted(keys)
    }

"""An algorithm and a config, to object code."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from convsmith.core.errors import BuildError, Error
from convsmith.ops.signature import Slot
from convsmith.runtime.artefact import Artefact, Entry
from convsmith.schedules.algorithm import Algorithm, Config, Job
from convsmith.targets.cpu import codegen, nest

from .cache import BUILD_LOCK


@dataclass(frozen=True)
class Lowered:
    """All but the machine code, which takes far longer."""

    artefact: Artefact
    nests: dict[str, nest.Nest]

    def write_object(self, path: Path) -> None:
        # LLVM ends the whole process if a write fails, so it only ever writes to memory.
        with open(os.memfd_create("kernel"), "rb") as memory:
            with _building(self.artefact.algorithm, self.artefact.problem):
                self._module().write_to_file(f"/proc/self/fd/{memory.fileno()}", "o")
            path.write_bytes(memory.read())

    def assembly(self) -> str:
        with _building(self.artefact.algorithm, self.artefact.problem):
            return str(self._module().inspect_source("asm"))

    def _module(self) -> Any:
        return codegen.generate(self.nests, self.artefact.target)


def lower(job: Job, algorithm: Algorithm, config: Config) -> Lowered:
    identity = json.dumps(
        [str(job.problem), job.target.name, job.machine.l2, algorithm.name, config], sort_keys=True
    )
    prefix = f"convsmith_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    nests, entries = {}, {}
    with _building(algorithm.name, job.problem):
        scheduled = algorithm.schedule(job, config)
        for role, function in scheduled.functions.items():
            symbol = f"{prefix}_{role}"
            loops = nests[symbol] = nest.read(function.schedule.mod, function.signature)
            entries[role] = Entry(
                symbol, len(loops.phases), loops.workspace[Slot.SHARED], loops.workspace[Slot.SCRATCH]
            )
    return Lowered(
        Artefact(job.problem, job.target, algorithm.name, config, scheduled.packed_bytes, entries), nests
    )


@contextlib.contextmanager
def _building(algorithm: str, problem: object) -> Iterator[None]:
    """One build at a time, and no TVM stack trace in the message; it stays attached as the cause."""
    try:
        with BUILD_LOCK:
            yield
    except Error:
        raise
    except Exception as error:
        reason = (str(error).strip().splitlines() or [type(error).__name__])[-1][:300]
        raise BuildError(f"{algorithm} failed to build {problem}: {reason}") from error

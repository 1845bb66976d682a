"""An algorithm and a config, to code."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from convsmith.core.errors import BuildError, Error
from convsmith.core.hardware import Machine, Target
from convsmith.core.problem import image_bytes
from convsmith.ops.signature import Slot
from convsmith.runtime.artefact import Artefact, Entry
from convsmith.runtime.gpu.plan import Plan
from convsmith.schedules.algorithm import Algorithm, Config, Job
from convsmith.targets import nest
from convsmith.targets.cpu import codegen as cpu
from convsmith.targets.gpu import codegen as gpu
from convsmith.targets.gpu import nvcc

from .cache import BUILD_LOCK


@dataclass(frozen=True)
class Lowered:
    """All but the code, which takes far longer."""

    artefact: Artefact
    nests: dict[str, nest.Nest]

    def code(self) -> bytes:
        """An object file, OpenCL source, or a CUDA fat binary."""
        target = self.artefact.target
        if not isinstance(target, Target):
            return (
                nvcc.fat_binary(self.source(), target.sm) if target.api == "cuda" else self.source().encode()
            )
        # LLVM ends the whole process if a write fails, so it only ever writes to memory.
        with open(os.memfd_create("kernel"), "rb") as memory:
            with _building(self.artefact.algorithm, self.artefact.problem):
                self._module(target).write_to_file(f"/proc/self/fd/{memory.fileno()}", "o")
            return memory.read()

    def source(self) -> str:
        """Assembly, OpenCL C or CUDA C++."""
        return self._source

    def fingerprint(self, code: bytes) -> str:
        """Equal for configs that lead to the same code under other names."""
        prefix = next(iter(self.nests)).rpartition("_")[0]
        code = self.source().encode() if self.artefact.target.architecture == "cuda" else code
        return hashlib.sha256(
            (code + repr(self.artefact.entries).encode()).replace(prefix.encode(), b"")
        ).hexdigest()

    @functools.cached_property
    def _source(self) -> str:
        target = self.artefact.target
        with _building(self.artefact.algorithm, self.artefact.problem):
            if isinstance(target, Target):
                return str(self._module(target).inspect_source("asm"))
            return gpu.source(self.nests, target)

    def _module(self, target: Target) -> Any:
        return cpu.generate(self.nests, target)


def lower(job: Job, algorithm: Algorithm, config: Config) -> Lowered:
    hardware = job.hardware
    cache_size = hardware.l2 if isinstance(hardware, Machine) else 0
    identity = json.dumps(
        [str(job.problem), hardware.target.name, cache_size, algorithm.name, config], sort_keys=True
    )
    prefix = f"convsmith_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    nests, entries = {}, dict[str, Entry | Plan]()
    with _building(algorithm.name, job.problem):
        scheduled = algorithm.schedule(job, config)
        for role, function in scheduled.functions.items():
            symbol = f"{prefix}_{role}"
            loops = nests[symbol] = nest.read(function.schedule.mod, function.signature)
            entries[role] = (_entry if isinstance(hardware, Machine) else gpu.plan)(symbol, loops)
    if scheduled.by_image and isinstance(run := entries["run"], Entry):
        x_step, out_step = image_bytes(job.problem)
        entries["run"] = replace(run, x_step=x_step, out_step=out_step)
    artefact = Artefact(job.problem, hardware.target, algorithm.name, config, scheduled.packed_bytes, entries)
    return Lowered(artefact, nests)


def _entry(symbol: str, loops: nest.Nest) -> Entry:
    return Entry(symbol, len(loops.phases), loops.workspace[Slot.SHARED], loops.workspace[Slot.SCRATCH])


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

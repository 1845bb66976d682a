"""An algorithm and a config, to code."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tvm

from convsmith.core.errors import BuildError, Error
from convsmith.core.keys import digest
from convsmith.core.problem import Problem
from convsmith.runtime.artefact import Artefact
from convsmith.runtime.gpu.plan import SPARE
from convsmith.schedules.algorithm import Algorithm, Config, Job, Probe
from convsmith.targets import nest

from .backends import Backend, Nests, backend_for
from .cache import BUILD_LOCK


@dataclass(frozen=True)
class Lowered:
    """All but the code, which takes far longer."""

    artefact: Artefact
    functions: dict[str, Any]  # scheduled TIR, by role
    nests: Nests
    backend: Backend

    def code(self) -> bytes:
        with _building(self.artefact.algorithm, self.artefact.problem):
            return self.backend.code(self.nests)

    def source(self) -> str:
        with _building(self.artefact.algorithm, self.artefact.problem):
            return self.backend.source(self.nests)

    def tir(self) -> tvm.IRModule:
        return tvm.IRModule(
            {role: each.with_attr("global_symbol", role) for role, each in self.functions.items()}
        )

    def fingerprint(self, code: bytes) -> str:
        """Equal for configs that lead to the same code under other names."""
        prefix = next(iter(self.nests)).rpartition("_")[0]
        whole = self.backend.essence(self.nests, code) + repr(self.artefact.entries).encode()
        return hashlib.sha256(whole.replace(prefix.encode(), b"")).hexdigest()


def lower(job: Job, algorithm: Algorithm, config: Config) -> Lowered:
    target, backend = job.hardware.target, backend_for(job.hardware.target)
    cache_size = job.machine.l2 if target.is_cpu else 0
    is_step = bool(job.fusion) or not isinstance(job.problem, Problem)
    sizes = job.problem._live if isinstance(job.problem, Problem) else ""
    facts = [str(job.problem), sizes, digest(job.fusion), target.name, cache_size, algorithm.name, config]
    identity = json.dumps(facts, sort_keys=True)
    prefix = f"convsmith_{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    nests, entries = {}, {}
    with _building(algorithm.name, job.problem):
        functions, packed_bytes = algorithm.schedule(job, config)
        spares: dict[str, Any] = {}
        if not isinstance(algorithm, Probe) and (spare := backend.spare(job)):
            spares, spare_bytes = spare[0].schedule(spare[1], {})
            packed_bytes = max(packed_bytes, spare_bytes)
        for role, function in (functions | {role + SPARE: each for role, each in spares.items()}).items():
            symbol = f"{prefix}_{role}"
            nests[symbol] = nest.read(function)
            entries[role] = backend.entry(symbol, nests[symbol])
    artefact = Artefact(
        str(job.problem) if is_step else job.problem, target, algorithm.name, config, packed_bytes, entries
    )
    return Lowered(artefact, functions, nests, backend)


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

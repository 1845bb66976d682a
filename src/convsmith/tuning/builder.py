"""Runs in a worker: builds candidates exactly as `compile` would."""

from pathlib import Path

from convsmith.compiler import cache
from convsmith.compiler.choice import find_algorithm, job_of
from convsmith.compiler.lowering import lower
from convsmith.compiler.request import Request
from convsmith.core.errors import BuildError, UnsupportedError
from convsmith.runtime.gpu.plan import Plan
from convsmith.schedules.gpu.rewrites import over_limits

from .candidate import Binary, Candidate


def build(request: Request, candidate: Candidate, folder: Path) -> Binary:
    job = job_of(request)
    algorithm = find_algorithm(job, candidate.algorithm)
    if fault := algorithm.refusal(job) or algorithm.fault(job, algorithm.completed(job, candidate.config)):
        raise BuildError(f"{algorithm.name} can't be built: {fault}")
    lowered = lower(job, algorithm, algorithm.completed(job, candidate.config))
    needed = lowered.artefact.workspace_bytes(request.machine.threads)
    if request.workspace_limit is not None and needed > request.workspace_limit:
        raise UnsupportedError(f"it needs {needed} bytes of workspace")
    plan = lowered.artefact.entries["run"]
    for launch in plan.launches if isinstance(plan, Plan) else ():  # only lowering shows what a trace needs
        if fault := over_limits(job, launch.block, launch.local_bytes):
            raise BuildError(fault)
    code = lowered.code()
    return Binary(cache.store(folder, lowered.artefact, code), lowered.fingerprint(code))

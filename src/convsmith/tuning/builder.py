"""Runs in a worker: builds candidates exactly as `compile` would."""

from pathlib import Path

from convsmith.compiler import cache
from convsmith.compiler.build import lower
from convsmith.compiler.choice import find_algorithm, job_of
from convsmith.compiler.request import Request
from convsmith.core.errors import UnsupportedError

from .candidate import Candidate


def build(request: Request, candidate: Candidate, folder: Path) -> cache.Built:
    job = job_of(request)
    lowered = lower(job, find_algorithm(job, candidate.algorithm), candidate.config)
    needed = lowered.artefact.workspace_bytes(request.machine.threads)
    if request.workspace_limit is not None and needed > request.workspace_limit:
        raise UnsupportedError(f"it needs {needed} bytes of workspace")
    return cache.store(folder, lowered.artefact, lowered.code())

"""Kernels for requests, from the cache if possible."""

import dataclasses
import functools
import math
import os
import warnings
from typing import NamedTuple

from convsmith.runtime.artefact import takes_any_batch
from convsmith.runtime.kernel import Kernel, Origin, Passport, make_kernel

from . import cache
from .installation import import_tvm
from .request import Request

LAST_RESORT, LARGE_PROBLEM = "general", 10**7  # operations


class AlgorithmInfo(NamedTuple):
    """What one algorithm makes of a problem, with its default config."""

    name: str
    refusal: str | None
    workspace_bytes: int | None


def build(request: Request) -> cache.Built:
    folder = cache.folder_for(request)
    if built := cache.find(folder):
        return built
    import_tvm()
    with cache.BUILD_LOCK:
        from .choice import choose

        lowered = choose(request)
        return cache.store(folder, lowered.artefact, lowered.code())


def warn_of_last_resort(request: Request, algorithm: str) -> None:
    asked = [request.algorithm, *(record.algorithm for record in request.records[:1])]
    if algorithm == LAST_RESORT and algorithm not in asked and request.problem.flops >= LARGE_PROBLEM:
        limit = "" if request.workspace_limit is None else " within workspace_limit"
        warnings.warn(
            f"only the slow algorithm {algorithm!r} takes {request.problem}{limit}; "
            "`convsmith explain` says why the others don't",
            stacklevel=2,
        )


def kernel_for(request: Request) -> Kernel:
    return _remembered(request, request.problem.name, os.environ.get("CONVSMITH_CACHE"))


def kernel_for_any_batch(request: Request) -> Kernel:
    """Without a record for this very batch, a kernel that this process has for another one serves."""
    problem = request.problem
    if request.records or not problem.batch or not takes_any_batch(problem, request.machine.target):
        return kernel_for(request)
    known = _of_other_batches(
        dataclasses.replace(request, problem=problem._with(batch=0)), os.environ.get("CONVSMITH_CACHE")
    )
    # A default for many images may leave too few tasks in one of them, or compute more than there are.
    most = math.inf if problem.batch >= request.machine.threads else 4 * problem.batch
    usable = [k for k in known if k.problem.batch <= most and int(k.config.get("images", 1)) <= problem.batch]
    if not usable:
        known.append(kernel_for(request))
    return (usable or known)[-1]


@functools.lru_cache(maxsize=1024)
def _of_other_batches(request: Request, *also_keyed_by: str | None) -> list[Kernel]:
    return []


@functools.lru_cache(maxsize=1024)
def _remembered(request: Request, *also_keyed_by: str | None) -> Kernel:
    built = build(request)
    warn_of_last_resort(request, built.artefact.algorithm)
    # A stored problem has no name.
    artefact = dataclasses.replace(built.artefact, problem=request.problem)
    kernel = make_kernel(artefact, lambda: build(request).load(), lambda: _origin(request))
    kernel._passport = Passport(functools.partial(kernel_for, request), built.folder.name)
    return kernel


def survey(request: Request) -> list[AlgorithmInfo]:
    import_tvm()
    from .choice import algorithms_for, job_of, lower

    job, found = job_of(request), []
    for algorithm in algorithms_for(job):
        refusal, workspace = algorithm.refusal(job), None
        if refusal is None:
            workspace = lower(job, algorithm, algorithm.default(job)).artefact.workspace_bytes(
                request.machine.threads
            )
        found.append(AlgorithmInfo(algorithm.name, refusal, workspace))
    return found


def _origin(request: Request) -> Origin:
    import_tvm()
    from .choice import choose

    return choose(request)

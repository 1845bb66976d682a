"""Builds stored configs in another process, since LLVM ends the process on a fault that it can't handle."""

import functools
import os
import signal
import warnings

from convsmith.core.errors import BuildError
from convsmith.runtime.artefact import Artefact

from . import worker
from .request import Request

IDLE_SECONDS = 30  # then the process ends, and frees TVM's memory


def is_risky(request: Request) -> bool:
    return bool(request.records) and request.machine.target.is_cpu and not worker.is_serving


def build(request: Request) -> tuple[Artefact, bytes] | None:
    """None, after a warning, if the first record can't be built. Call it under the build lock."""
    for _ in range(2):  # the process may have ended with its thread, or for idleness
        was_running = _worker(os.getpid()).is_running
        try:
            artefact, code, said = _worker(os.getpid()).call(f"{__name__}:_build", request)
        except (worker.WorkerError, BuildError) as error:
            cause = error
            if not was_running or _worker(os.getpid()).is_running:
                break
        except KeyboardInterrupt:  # or the next call would get this one's answer
            _worker(os.getpid()).close()
            raise
        else:
            for message in said:
                warnings.warn(message, stacklevel=2)
            return artefact, code
    record = request.records[0]
    warnings.warn(f"ignoring a record of {record.algorithm!r} for {request.problem}: {cause}", stacklevel=2)
    return None


@functools.cache
def _worker(owner: int) -> worker.Worker:
    return worker.Worker()


def _build(request: Request) -> tuple[Artefact, bytes, list[str]]:
    signal.alarm(0)
    try:
        worker.import_tvm_quickly()
        from .choice import choose

        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", UserWarning)
            lowered = choose(request)
        return lowered.artefact, lowered.code(), [str(w.message) for w in said if w.category is UserWarning]
    finally:
        signal.alarm(IDLE_SECONDS)

"""The code of a network's steps, from the cache if possible."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from convsmith.core.hardware import Machine
from convsmith.core.operations import Operation

from . import cache, kernels
from .cache import StepCode
from .installation import import_tvm
from .request import Request


@dataclass(frozen=True)
class Plain:
    """The request for a step that has just one schedule."""

    operation: Operation
    machine: Machine

    @property
    def key(self) -> str:
        return hashlib.sha256(json.dumps([repr(self.operation), asdict(self.machine)]).encode()).hexdigest()


StepRequest = Request | Plain


def find(request: StepRequest) -> StepCode | None:
    return StepCode.find(_folder(request))


def build(request: StepRequest) -> StepCode:
    if isinstance(request, Request):
        kernels.build(request)
    else:
        import_tvm()
        from .build import lower_step

        description, code = lower_step(
            request.operation, request.machine, f"convsmith_{request.key[:16]}_run"
        )
        cache.store_code(_folder(request), description, code, request.machine.target.architecture)
    built = find(request)
    assert built
    return built


def _folder(request: StepRequest) -> Path:
    return cache.folder_for(request) if isinstance(request, Request) else cache.keyed_folder(request.key)

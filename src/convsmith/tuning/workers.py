"""The processes of a tuning run: builders here, and runners here or on other machines."""

import itertools
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from convsmith.compiler.installation import require_tvm
from convsmith.compiler.request import Request
from convsmith.compiler.worker import LostWorkerError, Worker, WorkerError
from convsmith.core.cpus import usable_cpus
from convsmith.core.errors import ArgumentError, Error, SetupError
from convsmith.core.storage import scratch_folder
from convsmith.runtime import threads
from convsmith.runtime.shim import own_shim
from convsmith.runtime.targets import Hardware, find_target, hardware_for

from .address import Address
from .candidate import Binary, Candidate
from .runners import Runners

MAX_BUILDERS = 8
BUILD_TIMEOUT = 120.0
NETWORK_TIMEOUT, WAIT_FOR_WORKERS = 20.0, 30.0


class _Local(Worker):
    """Imports TVM the quick way each time it starts."""

    _is_importing = False

    def submit(self, function: str, *args: Any, timeout: float = 3600) -> None:
        if not self.is_running:
            self.start()
        if self._is_importing:
            self._is_importing = False
            self.result()
        super().submit(function, *args, timeout=timeout)

    def start(self) -> None:
        super().submit("convsmith.compiler.worker:import_tvm_quickly")
        self._is_importing = True


class _Remote(_Local):
    """Holds a session with another machine, and passes calls on to it."""

    def lease(self, tracker: Address, key: str) -> None:
        _Local.submit(self, "convsmith.tuning.rpc:lease", tracker, key, timeout=NETWORK_TIMEOUT)
        self.result()

    def submit(self, function: str, *args: Any, timeout: float = 3600) -> None:
        super().submit(
            "convsmith.tuning.rpc:forward", function, args, timeout, timeout=timeout + NETWORK_TIMEOUT
        )

    def result(self) -> Any:
        try:
            return super().result()
        except WorkerError as error:
            if self.is_running:  # the other machine reported it
                raise
            raise LostWorkerError(f"a worker stopped answering: {error}") from error


class Workers(Runners):
    """The first builder also searches. Building and timing never overlap."""

    def __init__(
        self, target: str, tracker: str | None = None, key: str | None = None, *, only_builds: bool = False
    ) -> None:
        if (tracker is None) != (key is None):
            raise ArgumentError("tracker and key go together; expected both or neither")
        super().__init__()
        self._target, self._tracker, self._key = target, Address.parse(tracker) if tracker else None, str(key)
        local = find_target(target)
        require_tvm()
        self.builders = [_Local() for _ in range(min(usable_cpus(), MAX_BUILDERS))]
        self._numbers = itertools.count()
        self._hardware: Hardware | None = None
        if not (self._tracker or only_builds):
            local.require_runnable()
            self._hardware = hardware_for(local, threads.count)
            self._runners.append(Worker())
            if local.is_cpu:
                own_shim()
        self._folder = scratch_folder()
        for builder in self.builders:
            builder.start()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        for worker in self.builders:
            worker.close()
        self._folder.cleanup()

    @property
    def hardware(self) -> Hardware:
        """That of the runners."""
        if self._hardware is None:
            self._hire()
        assert self._hardware
        return self._hardware

    @property
    def batch(self) -> int:
        return 3 * max(len(self.builders), len(self._runners))

    def search(self, function: str, *args: Any) -> Any:
        return self.builders[0].call(function, *args)

    def build(self, request: Request, candidates: Sequence[Candidate]) -> dict[Candidate, Binary | Error]:
        def submit(worker: Worker, candidate: Candidate) -> None:
            folder = Path(self._folder.name, str(next(self._numbers)))
            worker.submit("convsmith.tuning.builder:build", request, candidate, folder, timeout=BUILD_TIMEOUT)

        outcomes = dict(self._share_out(self.builders, candidates, submit))
        return {candidate: outcomes[candidate] for candidate in candidates}

    def _hire(self) -> None:
        """Every worker that the tracker has free under the key, if it is like the first."""
        assert self._tracker
        end = time.monotonic() + WAIT_FOR_WORKERS
        while not self._runners:
            if time.monotonic() > end:
                raise SetupError(
                    f"no worker is free under the key {self._key!r}; start one with "
                    f"`convsmith worker --tracker {self._tracker} --key {self._key}`"
                )
            free = self.builders[0].call(
                "convsmith.tuning.rpc:free_workers", self._tracker, self._key, timeout=NETWORK_TIMEOUT
            )
            self._runners += (hired := [_Remote() for _ in range(free)])
            for remote in hired:
                remote.start()
            for remote in hired:
                self._examine(remote)
            time.sleep(0 if self._runners else 0.5)

    def _examine(self, remote: _Remote) -> None:
        assert self._tracker
        try:
            remote.lease(self._tracker, self._key)
            found = remote.call("convsmith.tuning.runner:hardware", self._target, timeout=60)
            self._hardware = self._hardware or found
            if found != self._hardware:
                raise LostWorkerError(
                    f"a worker with {found.threads} threads of {found.name!r} is not like the first"
                )
        except LostWorkerError as error:
            warnings.warn(f"{error}; it is left out", stacklevel=2)
            remote.close()
            self._runners.remove(remote)

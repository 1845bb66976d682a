"""A built GPU kernel: puts operands where the launches of its plans need them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ...core.errors import ArgumentError
from .. import arrays
from ..arrays import Array
from ..artefact import Artefact
from ..module import Module
from .plan import Plan
from .queue import DeviceArray, Memory, Queue
from .target import GpuTarget


class _Resident:
    """An operand that is made on whichever device first needs it, and stays there."""

    def __init__(self, make: Callable[[Queue], Memory], outlives_the_call: bool) -> None:
        self._make, self._outlives_the_call = make, outlives_the_call
        self._made: dict[Hashable, Memory] = {}

    def on(self, queue: Queue) -> Memory:
        if queue.home not in self._made:
            memory = self._make(queue)
            if self._outlives_the_call:  # the next call may come on another queue
                queue.finish()
            self._made.setdefault(queue.home, memory)
        return self._made[queue.home]


class GpuModule(Module):
    def __init__(self, artefact: Artefact, code: bytes) -> None:
        assert isinstance(artefact.target, GpuTarget)
        self._artefact, self._target = artefact, artefact.target
        self._program = _Resident(lambda queue: queue.load(code), False)

    def pack(self, w: Array, parameters: Array, *, keep: bool) -> _Resident:
        operands = [arrays.on_host(each).copy() if keep else each for each in (w, parameters)]

        def make(queue: Queue) -> Memory:
            packed = queue.allocate(self._artefact.packed_bytes)
            self._launcher("pack", queue, [*(self._memory(each, queue) for each in operands), packed])()
            return packed

        return _Resident(make, keep)

    def constant(self, array: np.ndarray) -> _Resident:
        return _Resident(lambda queue: queue.upload(array), False)

    def run(self, role: str, operands: Sequence[Any], sizes: Sequence[int] = ()) -> None:
        """Returns at once if the result stays on the device."""
        *inputs, result = operands
        queues = [each.queue for each in operands if isinstance(each, DeviceArray)]
        queue = queues[0] if queues else self._target.own_queue()
        staged = arrays.plain(result)
        is_read = self._artefact.problem.direction == "backward_weight"  # by beta
        on_host = isinstance(staged, np.ndarray)
        out = queue.allocate(staged.nbytes) if on_host and not is_read else self._memory(staged, queue)
        self._launcher(role, queue, [*(self._memory(each, queue) for each in inputs), out])()
        if on_host:
            queue.download(out, staged)
        if staged is not result:
            arrays.assign(result, staged)

    def stopwatch(self, operands: Sequence[Any]) -> Callable[[], float]:
        queue = self._target.own_queue()
        launch = self._launcher("run", queue, [self._memory(each, queue) for each in operands])
        return lambda: queue.seconds(launch)

    def _launcher(self, role: str, queue: Queue, operands: list[Memory]) -> Callable[[], None]:
        plan, program = self._artefact.entries[role], self._program.on(queue)
        assert isinstance(plan, Plan)
        operands.append(queue.allocate(plan.shared_bytes) if plan.shared_bytes else None)

        def launch_all() -> None:
            for launch in plan.launches:
                queue.launch(program, launch, operands)

        return launch_all

    def _memory(self, operand: Array | _Resident, queue: Queue) -> Memory:
        if queue.api != self._target.api:
            raise ArgumentError(f"an array is on a {queue.api} device, but the target is {self._target.name}")
        if isinstance(operand, _Resident):
            return operand.on(queue)
        if isinstance(operand, np.ndarray):
            return queue.upload(arrays.plain(operand))
        if (operand.queue.api, operand.queue.home) != (queue.api, queue.home):
            raise ArgumentError("the arrays are on different devices or in different contexts; expected one")
        return operand.plain().memory

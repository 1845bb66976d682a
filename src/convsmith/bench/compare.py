"""Our kernels and the peers', timed in alternating bursts."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from convsmith.compiler.request import Request
from convsmith.compiler.worker import Worker
from convsmith.core.errors import Error
from convsmith.core.problem import Problem
from convsmith.runtime import threads
from convsmith.tuning import crowding
from convsmith.tuning.timing import in_turns

from .peers import environment_for

SETTLE_SECONDS = {"onnxruntime": 0.1}  # for idle threads to stop spinning; others take far less
USUAL_SETTLE_SECONDS = 0.02


@dataclass(frozen=True)
class Comparison:
    problem: Problem
    algorithm: str
    seconds: float
    limit: str  # "compute" or "memory", whichever allows the less speed
    share_of_limit: float  # Winograd can pass 1, since the limit counts the direct method's operations
    peer_seconds: dict[str, float]
    peer_errors: dict[str, str]
    was_busy: bool = False  # then the times say little, and none is compared

    def speedup(self, peer: str) -> float | None:
        return (
            self.peer_seconds[peer] / self.seconds
            if peer in self.peer_seconds and not self.was_busy
            else None
        )


def compare(requests: Sequence[Request], peers: Sequence[str], rounds: int) -> Iterator[Comparison]:
    with contextlib.ExitStack() as stack:
        environment = {"OMP_NUM_THREADS": str(threads.count)}
        ours = stack.enter_context(Worker(environment))
        others = [stack.enter_context(Worker(environment | environment_for(peer))) for peer in peers]
        ours.call("convsmith.compiler.worker:import_tvm_quickly")
        for request in requests:
            algorithm = ours.call("convsmith.bench.sides:prepare_ours", request)
            ready, errors = {"ours": ours}, {}
            for peer, worker in zip(peers, others, strict=True):
                try:
                    worker.call("convsmith.bench.sides:prepare_peer", peer, request)
                    ready[peer] = worker
                except Error as error:
                    errors[peer] = str(error)
            limits = ours.call("convsmith.bench.limits:prepare", request)
            # The probes take turns too, or the machine's drift would pass for a share of its limit.
            sides = {name: Side(name, worker) for name, worker in ready.items()}
            bursts: dict[str, Callable[[], float]] = {name: side.burst for name, side in sides.items()}
            bursts |= {limit: functools.partial(_probe, limit, ours) for limit in limits}
            times = dict(zip(bursts, in_turns(list(bursts.values()), rounds), strict=True))
            seconds, limit = times["ours"], max(limits, key=times.__getitem__)
            peer_seconds = {peer: times[peer] for peer in peers if peer in times}
            was_busy = request.machine.target.is_cpu and sides["ours"].was_busy()
            yield Comparison(
                request.problem,
                algorithm,
                seconds,
                limit,
                times[limit] / seconds,
                peer_seconds,
                errors,
                was_busy,
            )


class Side:
    """One library, ready to run in its worker."""

    def __init__(self, name: str, worker: Worker) -> None:
        self._name, self._worker, self._waiting = name, worker, list[float]()

    def burst(self) -> float:
        seconds, waiting = self._worker.call("convsmith.bench.sides:burst")
        self._waiting.append(waiting)
        time.sleep(SETTLE_SECONDS.get(self._name, USUAL_SETTLE_SECONDS))
        return float(seconds)

    def was_busy(self) -> bool:
        """Warns if so."""
        if is_busy := crowding.is_too_busy(statistics.median(self._waiting)):
            crowding.warn("the times are too long, and no ratio is given")
        return is_busy


def _probe(limit: str, worker: Worker) -> float:
    return float(worker.call("convsmith.bench.limits:one_burst", limit))

"""Runs in a worker: checks and times whole programs, so that each kernel is met as the network meets it."""

import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from convsmith.core.errors import CheckError
from convsmith.network.cache import executable, mapped_weights
from convsmith.network.checking import largest_error
from convsmith.runtime.executable import Executable
from convsmith.runtime.network import made_up_ports
from convsmith.runtime.program import Program

from .crowding import Crowding

MOST_ROUNDS = 200
_loaded: dict[str, Executable] = {}  # the last race's entrants


def race(
    programs: Sequence[Program], weights: Path, bound: float, least_rounds: int, seconds: float
) -> tuple[list[np.ndarray], float]:
    """For each program, its steps' seconds in each round; and how many threads waited for a core.

    Each must give the first one's outputs, within `bound`.
    """
    kept = {repr(p): _loaded.get(repr(p)) or executable(p, mapped_weights(weights)) for p in programs}
    _loaded.clear()
    _loaded.update(kept)
    entrants, ports = [kept[repr(each)] for each in programs], made_up_ports(programs[0])
    batch, outputs, results = programs[0].batch or 1, ports[len(programs[0].inputs) :], []
    for entrant in entrants:
        entrant.run(ports, batch)
        results.append([each.copy() for each in outputs])
        if (error := largest_error(results[-1], results[0])) > bound:
            raise CheckError(f"the network's outputs moved by {error:.2g} of the largest; allowed {bound}")
    rounds, crowding, end = list[list[np.ndarray]](), Crowding(), time.perf_counter() + seconds
    while len(rounds) < least_rounds or (time.perf_counter() < end and len(rounds) < MOST_ROUNDS):
        rounds.append([np.zeros(len(each.steps), "int64") for each in programs])
        for entrant, spent in zip(entrants, rounds[-1], strict=True):
            entrant.run(ports, batch)  # so that the caches hold this one's weights, if they can
            entrant.run(ports, batch, spent)
    return [np.array(each) / 1e9 for each in zip(*rounds, strict=True)], crowding.waiting()

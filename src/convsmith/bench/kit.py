"""What a kit's measure.py runs: the tuner's own searches, over candidates that are already built."""

import argparse
import math
import sys
import time
import warnings
from pathlib import Path

from ..compiler.request import Request
from ..core.errors import ArgumentError, Error
from ..core.text import duration, knobs, printable
from ..runtime import threads
from ..runtime.targets import find_target, hardware_for
from ..tuning.kit import Kit, KitWorkers
from ..tuning.search import Search
from ..tuning.session import Budget, Session
from .on_device import sentence

CUDNN_SHARE = 0.2  # of the seconds


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(description="Check and time this kit's candidates, and record them.")
    parser.add_argument("--out", type=Path, metavar="FILE", required=True, help="a later run goes on from it")
    parser.add_argument("--seconds", type=float, metavar="S", help="default: until all are measured")
    parser.add_argument("--target", help="opencl:DEVICE chooses a device")
    args = parser.parse_args()
    if args.seconds is not None and not 0 < args.seconds < math.inf:
        parser.error(f"--seconds is {args.seconds}; expected a positive number")
    warnings.showwarning = lambda message, *_, **__: _note(f"warning: {message}")
    try:
        _measure(Kit.read(folder), args.target, args.out, args.seconds)
    except Error as error:
        _note(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        _note(f"interrupted; the same command goes on from {args.out}")
        return 130
    _note(f"where convsmith is, run: convsmith records merge {args.out}")
    return 0


def _measure(kit: Kit, device: str | None, out: Path, seconds: float | None) -> None:
    start, target = time.monotonic(), find_target(device) if device else kit.target
    if target.name != kit.target.name:
        raise ArgumentError(f"--target is {device!r}, but the kit is for {kit.target.name}")
    target.require_runnable()
    machine, has_peer = hardware_for(target, threads.count), target.architecture == "cuda"
    requests = [
        Request(
            each.problem,
            hardware_for(each.target, threads.count) if target.is_cpu else machine,
            fast_math=kit.fast_math,
        )
        for each in kit.entrants
    ]
    most = max(len(each.binaries) for each in kit.entrants)
    _note(f"measuring up to {most} candidates of each of {len(requests)} problems on {machine.name}")
    with KitWorkers(kit) as workers:
        session = Session(requests, workers, out)
        budget = Budget(most, seconds and seconds * (1 - CUDNN_SHARE * has_peer))
        session.run(budget, [each.count for each in kit.entrants], start, _report)
        for search in session.searches:
            if has_peer and time.monotonic() < start + (seconds or math.inf):
                _beside_cudnn(workers, search)
    session.require_all()


def _report(search: Search) -> None:
    label = search.request.problem.name or search.request.problem
    for candidate, error in search.errors:
        _note(f"{label}: {candidate.algorithm} {knobs(candidate.config)} failed: {error}")
    if tuned := search.result():
        gain = f"{tuned.default_seconds / tuned.seconds:.2f}x the default, {tuned.trials} new trials"
        line = f"{label}: {duration(tuned.seconds)}, {gain}; {tuned.algorithm} {knobs(tuned.config)}"
        print(printable(line), flush=True)


def _beside_cudnn(workers: KitWorkers, search: Search) -> None:
    if (tuned := search.result()) and (winner := search.winner()):
        row = {"problem": str(tuned.problem), "name": tuned.problem.name, "algorithm": tuned.algorithm}
        try:
            row |= workers.run(search.request, "convsmith.bench.on_device:examine_built", winner)
        except Error as error:
            row["failure"] = str(error)
        print(printable(sentence(row)), flush=True)


def _note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)

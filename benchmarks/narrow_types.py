"""Kernels of the narrower types, beside our own float32 or int8 kernels of the same shapes."""

import statistics
from pathlib import Path

import numpy as np
from tables import note, print_summary, times

import convsmith as cs
from convsmith.compiler.checking import Case, random_operands
from convsmith.core.hardware import host_target
from convsmith.core.problem import operand_shapes
from convsmith.sources.reading import read_sources
from convsmith.tuning.timing import Stopwatch, burst, stopwatch

WORKLOADS = Path(__file__).with_name("workloads")
ROUNDS, BURST_SECONDS = 9, 0.015
COMPARISONS = (  # suite, target, type, its rival
    ("dense", "host", "f16", "f32"),
    ("dense", "host", "bf16", "f32"),
    ("large_depthwise", "host", "f16", "f32"),
    ("large_depthwise", "host", "bf16", "f32"),
    ("dense", "avx2", "u8:s4:u8", "u8:s8:u8"),
    ("dense", "host", "u8:s4:u8", "u8:s8:u8"),
    ("depthwise", "host", "u8:s8:s16", "u8:s8:s32"),
    ("depthwise", "avx2", "u8:s8:s16", "u8:s8:s32"),
)


def timed(shape: cs.Problem, target: str, types: str) -> Stopwatch:
    problem = cs.Problem.parse(f"--dt={types} {str(shape).split()[-1]}")
    out = np.broadcast_to(0.0, operand_shapes(problem)["out"])  # `convsmith verify` checks them
    case = Case(problem, *random_operands(problem, np.random.default_rng(0)), out, out, 1)
    return stopwatch(cs.compile(problem, target=target, records=False), case, case.empty_result())


def speeds(suite: str, target: str, types: str, rival: str) -> list[float]:
    found = []
    for shape in read_sources([str(WORKLOADS / f"{suite}.txt")], {"layout": "channels_last"}).counts:
        ours, theirs = timed(shape, target, types), timed(shape, target, rival)
        found.append(
            statistics.median(
                burst(theirs, BURST_SECONDS) / burst(ours, BURST_SECONDS) for _ in range(ROUNDS)
            )
        )
    note(suite, target, types, *map(times, found))
    return found


if __name__ == "__main__":
    title = "`{2}` over `{3}`, on `{0}.txt` and `{1}`"
    own = host_target().name
    distinct = dict.fromkeys(
        (suite, "host" if on == own else on, *types) for suite, on, *types in COMPARISONS
    )
    print_summary("types", {title.format(*each): speeds(*each) for each in distinct})

"""Kernels for any size beside the fixed ones: at their typical size, and at two others."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from tables import note, print_summary, times

import convsmith as cs
from convsmith.compiler.checking import Case, random_case
from convsmith.sources.reading import read_sources

ROUNDS, BURST_SECONDS = 9, 0.02
SUITES = [
    str(Path(__file__).with_name("workloads") / f"{name}.txt") for name in ("dense", "depthwise", "conv3d")
]


def call_of(kernel: cs.Kernel, case: Case) -> Callable[[], object]:
    case.check(kernel)
    out = case.empty_result()
    if case.problem.direction == "backward_weight":
        return lambda: kernel(case.first, case.second, out=out)
    bound = kernel.bind(case.second, case.options["bias"], quant=case.options.get("quant"))
    return lambda: bound(case.first, out=out)


def burst(call: Callable[[], object]) -> float:
    taken, end = list[float](), time.perf_counter() + BURST_SECONDS
    while len(taken) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        taken.append(time.perf_counter() - start)
    return statistics.median(taken[1:])


def speed(flexible: cs.Kernel, scale: float) -> float:
    """Over the fixed kernel's."""
    problem = flexible.problem._resized([max(round(a.size * scale), a.span) for a in flexible.problem._axes])
    case = random_case(problem)
    ours, fixed = (
        call_of(flexible, case),
        call_of(cs.compile(problem, target=flexible.target, records=False), case),
    )
    return statistics.median(burst(fixed) / burst(ours) for _ in range(ROUNDS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=SUITES)
    parser.add_argument("--scales", nargs="+", type=float, default=[1, 0.7, 1.3])
    parser.add_argument("--target", default="host")
    parser.add_argument("--layout", default="channels_last")
    args, rows = parser.parse_args(), []
    for each in read_sources(args.workloads, {"layout": args.layout}).counts:
        kernel = cs.compile(each, target=args.target, records=False, any_size=True)
        rows.append([speed(kernel, scale) for scale in args.scales])
        note(*map(times, rows[-1]), kernel.algorithm, each.name or each)
    columns = zip(args.scales, zip(*rows, strict=True), strict=True)
    print_summary(
        "kernels for any size, over the fixed ones",
        {f"at {scale:.0%} of the typical size": ratios for scale, ratios in columns},
    )

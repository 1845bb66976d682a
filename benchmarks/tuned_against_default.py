"""Times each problem's recorded winner beside its default, apart from the search that chose it."""

import argparse
import functools
import statistics

import convsmith as cs
from convsmith.compiler.checking import random_case
from convsmith.sources.reading import read_sources
from convsmith.tuning.timing import burst, in_turns, placements, stopwatch

ROUNDS, BURST_SECONDS = 31, 0.025


def speedup(problem: cs.Problem, records: str) -> float:
    """With the result placed where that is worse for the winner."""
    tuned, default = (cs.compile(problem, records=each) for each in (records, False))
    if (tuned.algorithm, tuned.config) == (default.algorithm, default.config):
        print(f"{problem}: the default stayed", flush=True)
        return 1
    case, ratios = random_case(problem), []
    for out in placements(case):
        bursts = [
            functools.partial(burst, stopwatch(each, case, out), BURST_SECONDS) for each in (tuned, default)
        ]
        own, usual = in_turns(bursts, ROUNDS)
        ratios.append(usual / own)
    print(f"{problem}: {min(ratios):.2f}x to {max(ratios):.2f}x", flush=True)
    return min(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--records", required=True)
    args = parser.parse_args()
    problems = read_sources(args.workloads, {"layout": "channels_last"}).counts
    ratios = [speedup(problem, args.records) for problem in problems]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()

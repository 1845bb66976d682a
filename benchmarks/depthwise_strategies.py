"""Do register tiles or local memory win a depthwise problem on a GPU, and how near do they come to a copy?"""

import argparse
import functools
import tempfile
from pathlib import Path

import convsmith as cs
from convsmith.bench.limits import probe_stopwatch
from convsmith.compiler import cache
from convsmith.compiler.checking import random_case
from convsmith.compiler.choice import find_algorithm, job_of
from convsmith.compiler.lowering import lower
from convsmith.compiler.request import Request, make_request
from convsmith.runtime.kernel import Kernel, make_kernel
from convsmith.schedules.gpu.probes import MemoryProbe
from convsmith.tuning.timing import burst, in_turns, stopwatch

FIRST_GUESS = {"rows": 2, "columns": 2, "lanes": 4, "items_rows": 2, "items_columns": 2, "items_channels": 8}


def first_guess(request: Request, name: str, folder: Path) -> Kernel:
    job = job_of(request)
    algorithm = find_algorithm(job, name)
    lowered = lower(job, algorithm, algorithm.default(job) | FIRST_GUESS)
    return make_kernel(
        lowered.artefact, cache.store(folder / name, lowered.artefact, lowered.code()).load, str
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("descriptor", nargs="?", default="g32mb1ic32ih114oc32kh3ph0")
    parser.add_argument("--target", default="opencl")
    parser.add_argument("--dt", default="f16", choices=("f16", "f32"))
    parser.add_argument("--seconds", type=float, default=90, help="for the search")
    args = parser.parse_args()
    problem = cs.Problem.parse(f"--dt={args.dt} {args.descriptor}")
    request, case = make_request(problem, args.target), random_case(problem)
    with tempfile.TemporaryDirectory() as scratch:
        records = Path(scratch, "records.jsonl")
        cs.tune([problem], target=args.target, seconds=args.seconds, records=records)
        kernels = {
            "registers, first guess": first_guess(request, "depthwise", Path(scratch)),
            "local memory, first guess": first_guess(request, "depthwise_local", Path(scratch)),
            "tuned": cs.compile(problem, target=args.target, records=records),
        }
        for kernel in kernels.values():
            case.check(kernel)
    timed = {label: stopwatch(kernel, case, case.empty_result()) for label, kernel in kernels.items()}
    timed["plain copy"] = probe_stopwatch(request, MemoryProbe())
    times = in_turns([functools.partial(burst, each, 0.02) for each in timed.values()], 21)
    moved = case.first.nbytes + case.second.nbytes + case.empty_result().nbytes
    print(f"{problem} on {request.machine.name}")
    for label, seconds in zip(timed, times, strict=True):
        share = times[-1] / seconds
        print(
            f"{label:26} {seconds * 1e6:8.1f} us {moved / seconds / 1e9:7.1f} GB/s {share:5.0%} of the copy"
        )
    print(f"tuned is {min(times[:2]) / times[2]:.2f}x the better first guess")
    print(kernels["tuned"].algorithm, kernels["tuned"].config)


if __name__ == "__main__":
    main()

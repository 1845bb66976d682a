"""Our search against stock MetaSchedule with ten times the time."""

import argparse
import functools
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path

import convsmith as cs
from convsmith.compiler.checking import random_case
from convsmith.compiler.worker import Worker
from convsmith.tuning.timing import Stopwatch, burst, in_turns, stopwatch

PROBLEMS = {
    "dense": "mb1ic256ih14oc256kh3ph1",
    "depthwise": "g96mb1ic96ih56oc96kh7ph3",
    "int8": "--dt=u8:s8:s32 mb1ic64ih56oc64kh3ph1",
    "backward-weight": "--dir=BWD_W g32mb16ic256ih56oc256oh28kh3sh2ph1",
}
SETTLE_SECONDS = 0.1  # for our idle threads to stop spinning


def tuned(problem: cs.Problem, records: Path) -> Stopwatch:
    kernel, case = cs.compile(problem, records=records), random_case(problem)
    case.check(kernel)
    return functools.partial(burst, stopwatch(kernel, case, case.empty_result()), 0.025)


def paused_between_bursts(stock: Worker) -> float:
    """TVM's idle threads spin for long enough to slow our next burst tenfold."""
    assert stock._process
    time.sleep(SETTLE_SECONDS)
    stock._process.send_signal(signal.SIGCONT)
    seconds = stock.call("stock_metaschedule:burst")
    stock._process.send_signal(signal.SIGSTOP)
    return seconds


def against_stock(name: str, seconds: float, folder: Path) -> float:
    problem, threads = cs.Problem.parse(PROBLEMS[name]), cs.get_num_threads()
    (ours,) = cs.tune([problem], seconds=seconds, records=folder / name)
    with Worker({"TVM_NUM_THREADS": str(threads)}) as stock:
        stock.call("convsmith.compiler.worker:import_tvm_quickly")
        start = time.monotonic()
        trials = stock.call("stock_metaschedule:tune", problem, 10 * seconds, threads)
        spent = time.monotonic() - start
        stock_side = functools.partial(paused_between_bursts, stock)
        stock_side()
        own, theirs = in_turns([tuned(problem, folder / name), stock_side], 11)
    print(
        f"{name:16} ours {own * 1e6:7.1f} us ({ours.trials} trials in {seconds:.0f} s), "
        f"stock {theirs * 1e6:7.1f} us ({trials} in {spent:.0f} s): {theirs / own:.2f}x",
        flush=True,
    )
    return theirs / own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--seconds", type=float, default=30, help="of our search")
    args = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    )
    with tempfile.TemporaryDirectory() as folder:
        ratios = [against_stock(name, args.seconds, Path(folder)) for name in args.only]
    print(f"geometric mean against stock: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()

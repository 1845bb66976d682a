"""What other threads cost a kernel: busy processes, from Python and C, and PyTorch's between calls."""

import contextlib
import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from tables import print_table

import convsmith as cs
from convsmith.tuning.timing import Run, in_turns

LAYERS = ("g384mb1ic384ih14oc384kh3ph1", "g96mb1ic96ih56oc96kh7ph3", "mb1ic64ih56oc64kh3ph1")
THREADS = cs.get_num_threads()


def mean(run: Run, seconds: float = 0.3) -> float:
    """Not the median: the rare long waits are the point."""
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        run()
        calls += 1
    return (time.perf_counter() - start) / calls


@contextlib.contextmanager
def busy(count: int) -> Iterator[None]:
    spin = "import time\nend = time.time() + 60\nwhile time.time() < end: pass"
    others = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for other in others:
            other.kill()


def bound_call(problem: cs.Problem) -> Run:
    x, w, y = (torch.randn(shape).numpy() for shape in (problem.x_shape, problem.w_shape, problem.y_shape))
    return functools.partial(cs.compile(problem, records=False).bind(w), x, out=y)


def from_python(run: Run, threads: int) -> float:
    cs.set_num_threads(threads)
    return mean(run)


def from_c(program: Path, threads: int) -> float:
    return float(subprocess.check_output([program, str(threads)]))


def beside_busy_processes(layer: str, folder: Path) -> Iterator[float]:
    """Over the time on one thread."""
    problem = cs.Problem.parse(f'{layer}n"layer"')
    cs.export([problem], folder, records=False)
    source, program = Path(__file__).with_suffix(".c"), folder / "time"
    subprocess.run(
        ["cc", source, f"-I{folder}", folder / "libkernels.a", "-pthread", "-o", program], check=True
    )
    callers = functools.partial(from_python, bound_call(problem)), functools.partial(from_c, program)
    for count in (THREADS // 2, THREADS):
        with busy(count):
            for timed in callers:
                many, one = map(sum, zip(*((timed(THREADS), timed(1)) for _ in range(5)), strict=True))
                yield many / one
    cs.set_num_threads(THREADS)


def alternating_with_pytorch(layer: str) -> float:
    """Over the two apart."""
    problem = cs.Problem.parse(layer, layout="channels_first")
    x, w, ours = torch.randn(problem.x_shape), torch.randn(problem.w_shape), bound_call(problem)
    theirs = functools.partial(torch.conv2d, x, w, padding=problem.padding[0], groups=problem.groups)
    runs = (lambda: (ours(), theirs()), ours, theirs)
    both, *apart = in_turns([functools.partial(mean, run, 0.1) for run in runs], 15)
    return both / sum(apart)


if __name__ == "__main__":
    rows = []
    for layer in LAYERS:
        with tempfile.TemporaryDirectory() as folder:
            ratios = [alternating_with_pytorch(layer), *beside_busy_processes(layer, Path(folder))]
        rows.append([f"`{layer}`", *(f"{ratio:.2f}" for ratio in ratios)])
    header = ["in turns with PyTorch", "half the cores busy", "from C", "all busy", "from C"]
    print_table(["layer", *header], rows)

"""What an export's check_gpu.py runs: checks each kernel on the GPU, and times it beside cuDNN."""

import argparse
import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

from ..compiler.checking import Case, random_case
from ..core.errors import Error
from ..core.text import printable
from ..export.library import Library
from ..runtime.kernel import Kernel
from ..tuning.timing import Run, Stopwatch, burst, in_turns, stopwatch

ROUNDS, BURST_SECONDS = 5, 0.005


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(description="Check each kernel, and time it beside cuDNN.")
    parser.add_argument("--target", help="opencl:DEVICE chooses a device")
    parser.add_argument("--json", action="store_true", help="print one JSON object a kernel")
    args, failures = parser.parse_args(), 0
    for problem, kernel in Library(folder, args.target).items():
        row: dict[str, Any] = {"problem": str(problem), "name": problem.name, "algorithm": kernel.algorithm}
        try:
            case = random_case(problem)
            row["error"] = case.check(kernel)
            row |= _times(kernel, case)
        except Error as error:
            row["failure"], failures = str(error), failures + 1
        print(json.dumps(row) if args.json else printable(_sentence(row)), flush=True)
    return int(failures > 0)


def _times(kernel: Kernel, case: Case) -> dict[str, Any]:
    try:
        sides, absent = _beside_cudnn(kernel, case), None
    except (Error, RuntimeError) as error:  # PyTorch's errors are RuntimeErrors
        sides, absent = {"seconds": stopwatch(kernel, case, case.empty_result())}, str(error)
    times = in_turns([functools.partial(burst, timed, BURST_SECONDS) for timed in sides.values()], ROUNDS)
    return dict(zip(sides, times, strict=True)) | {"no_cudnn": absent}


def _beside_cudnn(kernel: Kernel, case: Case) -> dict[str, Stopwatch]:
    if not kernel.target.startswith("cuda") or not importlib.util.find_spec("torch"):
        raise Error("it needs a CUDA export, and PyTorch")
    import torch

    from . import peer_torch

    if not torch.cuda.is_available():
        raise Error("this PyTorch has no CUDA")
    theirs = peer_torch.convolution(case.problem, "cuda")
    first, second, out = (torch.from_numpy(a).cuda() for a in (case.first, case.second, case.empty_result()))
    ours: Run = functools.partial(kernel, first, second, out=out)
    if case.problem.direction != "backward_weight":
        residual = torch.from_numpy(case.options["residual"]).cuda() if case.problem.residual else None
        ours = functools.partial(kernel.bind(second, case.options["bias"]), first, residual=residual, out=out)
    return {"seconds": peer_torch.cuda_stopwatch(ours), "cudnn_seconds": peer_torch.cuda_stopwatch(theirs)}


def _sentence(row: dict[str, Any]) -> str:
    label = f"{row['name'] or row['problem']} ({row['algorithm']})"
    if "failure" in row:
        return f"{label}: FAILED: {row['failure']}"
    ours = f"{label}: ok, error {row['error']:.1e}, {row['seconds'] * 1e6:.1f} us"
    if row["no_cudnn"]:
        return f"{ours}; no cuDNN time: {row['no_cudnn']}"
    return f"{ours}; cuDNN {row['cudnn_seconds'] * 1e6:.1f} us, {row['cudnn_seconds'] / row['seconds']:.2f}x"

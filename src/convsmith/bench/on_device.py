"""What an export's check_gpu.py runs: checks each kernel on the GPU, and times it beside cuDNN."""

import argparse
import functools
import importlib.util
import json
from pathlib import Path
from typing import Any

from ..compiler.checking import random_case
from ..compiler.worker import Worker
from ..core.errors import Error
from ..core.text import printable
from ..export.library import Library
from ..runtime.built import Built
from ..runtime.kernel import Kernel, make_kernel
from ..tuning.timing import Stopwatch, burst, in_turns, stopwatch

ROUNDS, BURST_SECONDS = 5, 0.005


def main(folder: Path) -> int:
    parser = argparse.ArgumentParser(description="Check each kernel, and time it beside cuDNN.")
    parser.add_argument("--target", help="opencl:DEVICE chooses a device")
    parser.add_argument("--json", action="store_true", help="print one JSON object a kernel")
    args, failures = parser.parse_args(), 0
    with Worker() as worker:  # so that a kernel's fault costs only that kernel
        for problem, kernel in Library(folder, args.target).items():
            row = {"problem": str(problem), "name": problem.name, "algorithm": kernel.algorithm}
            try:
                row |= worker.call(f"{__name__}:examine_exported", folder, args.target, str(problem))
            except Error as error:
                row["failure"], failures = str(error), failures + 1
            print(json.dumps(row) if args.json else printable(sentence(row)), flush=True)
    return int(failures > 0)


def examine_exported(folder: Path, target: str | None, problem: str) -> dict[str, Any]:
    return _examine(Library(folder, target)[problem])


def examine_built(built: Built) -> dict[str, Any]:
    return _examine(make_kernel(built.artefact, built.load))


def _examine(kernel: Kernel) -> dict[str, Any]:
    case, absent = random_case(kernel.problem), None
    error, sides = case.check(kernel), {"seconds": stopwatch(kernel, case, case.empty_result())}
    try:
        sides["cudnn_seconds"] = _cudnn(kernel)
    except (Error, RuntimeError) as failure:  # PyTorch's errors are RuntimeErrors
        absent = str(failure)
    times = in_turns([functools.partial(burst, timed, BURST_SECONDS) for timed in sides.values()], ROUNDS)
    return {"error": error, **dict(zip(sides, times, strict=True)), "no_cudnn": absent}


def _cudnn(kernel: Kernel) -> Stopwatch:
    if not kernel.target.startswith("cuda") or not importlib.util.find_spec("torch"):
        raise Error("it needs a CUDA target, and PyTorch")
    import torch

    from . import peer_torch

    if not torch.cuda.is_available():
        raise Error("this PyTorch has no CUDA")
    return peer_torch.cudnn_stopwatch(kernel.problem)


def sentence(row: dict[str, Any]) -> str:
    label = f"{row['name'] or row['problem']} ({row['algorithm']})"
    if "failure" in row:
        return f"{label}: FAILED: {row['failure']}"
    ours = f"{label}: ok, error {row['error']:.1e}, {row['seconds'] * 1e6:.1f} us"
    if row["no_cudnn"]:
        return f"{ours}; no cuDNN time: {row['no_cudnn']}"
    return f"{ours}; cuDNN {row['cudnn_seconds'] * 1e6:.1f} us, {row['cudnn_seconds'] / row['seconds']:.2f}x"

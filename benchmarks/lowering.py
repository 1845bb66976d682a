"""The same scheduled TIR through our CPU lowering and through stock `tvm.compile`, on one thread."""

import functools
import os
import sys
import time

import numpy as np
import tvm

import convsmith as cs
from convsmith.compiler.checking import random_case
from convsmith.core.hardware import host_target
from convsmith.core.text import duration
from convsmith.targets import nest
from convsmith.targets.cpu import codegen
from convsmith.tuning.timing import burst, in_turns, stopwatch, wall_clock

LAYERS = (
    "mb1ic64ih56oc64kh3ph1",
    "g54mb1ic54ih56oc54kh3ph1",
    "--layout=channels_first mb1ic64ih56oc64kh3ph1",
    "--dt=u8:s8:u8 mb1ic64ih56oc256kh1",
)


def compare(problem: cs.Problem) -> None:
    kernel, case = cs.compile(problem, records=False), random_case(problem)
    function, start = kernel.tir()["run"], time.perf_counter()
    codegen.generate({"run": nest.read(function)}, host_target()).inspect_source("asm")
    middle = time.perf_counter()
    target = {"kind": "llvm", "mcpu": host_target().llvm_cpu}
    stock = tvm.compile(tvm.IRModule({"run": function}), target).jit()["run"]
    builds = middle - start, time.perf_counter() - middle
    shapes = ([getattr(size, "value", problem.batch) for size in each.shape] for each in function.params)
    tensors = [
        tvm.runtime.tensor(np.ones(shape, str(each.dtype)))
        for shape, each in zip(shapes, function.params, strict=True)
    ]
    sides = stopwatch(kernel, case, case.empty_result()), wall_clock(lambda: stock(*tensors))
    ours, theirs = in_turns([functools.partial(burst, side, 0.05) for side in sides], 9)
    print(f"{problem} ({kernel.algorithm}): builds in {builds[0]:.2f} s against {builds[1]:.2f} s, ", end="")
    print(f"runs in {duration(ours)} against {duration(theirs)}")


if __name__ == "__main__":
    os.environ["TVM_NUM_THREADS"] = "1"
    cs.set_num_threads(1)
    for layer in sys.argv[1:] or LAYERS:
        compare(cs.Problem.parse(layer))

"""Stock MetaSchedule on a textbook 2-D channels-last convolution, for search.py. It runs in a worker.

It gets every help that leaves its search as it is: all the threads, a long build timeout, and build workers
that skip the 25 s import of tensor intrinsics. It goes without them: its VNNI one doesn't compile, and
its AVX-512 one gives wrong sums.
"""

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tvm
from tvm import te, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from convsmith import Problem
from convsmith.compiler.checking import random_array
from convsmith.compiler.worker import import_tvm_quickly
from convsmith.core.hardware import host_target
from convsmith.targets.cpu.codegen import llvm_target
from convsmith.tuning import timing

_TIME_IS_UP = "the time is up"
_best: list[Callable[[], object]] = []


def define(problem: Problem) -> list[te.Tensor]:
    (batch, height, width, channels), (rows, columns) = problem.x_shape, problem._axes
    outputs, inputs = problem.w_shape[:2]
    x, zero = te.placeholder(problem.x_shape, problem.dtype, "x"), tirx.const(0, problem.dtype)

    def pad(n: Any, h: Any, w: Any, c: Any) -> Any:
        h, w = h - rows.before, w - columns.before
        return tirx.if_then_else(tirx.all(h >= 0, h < height, w >= 0, w < width), x[n, h, w, c], zero)

    padded = te.compute(
        (batch, *((a.out - 1) * a.stride + a.span for a in problem._axes), channels), pad, "padded"
    )

    def under(n: Any, h: Any, w: Any, r: Any, s: Any, i: Any, o: Any) -> Any:
        at = (h * rows.stride + r * rows.dilation, w * columns.stride + s * columns.dilation)
        return padded(n, *at, o // (outputs // problem.groups) * inputs + i).astype(problem.out_dtype)

    filter_shape = (rows.kernel, columns.kernel, inputs, outputs)
    if problem.direction == "backward_weight":
        dy, k = (
            te.placeholder(problem.y_shape, name="dy"),
            [te.reduce_axis((0, n)) for n in problem.y_shape[:3]],
        )
        return [
            x,
            dy,
            te.compute(filter_shape, lambda r, s, i, o: te.sum(under(*k, r, s, i, o) * dy(*k, o), k), "dw"),
        ]
    weights, k = (
        te.placeholder(filter_shape, problem.w_dtype, "w"),
        [te.reduce_axis((0, n)) for n in filter_shape[:3]],
    )

    def add_up(n: Any, h: Any, w: Any, o: Any) -> Any:
        return te.sum(under(n, h, w, *k, o) * weights(*k, o).astype(problem.out_dtype), k)

    return [x, weights, te.compute(problem.y_shape, add_up, "y")]


@derived_object
class _Deadline(ms.measure_callback.PyMeasureCallback):
    def __init__(self, seconds: float) -> None:
        self.end = time.monotonic() + seconds

    def apply(self, *_: Any) -> None:
        if time.monotonic() > self.end:
            raise RuntimeError(_TIME_IS_UP)  # MetaSchedule only counts trials


@contextlib.contextmanager
def _until_the_deadline() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if _TIME_IS_UP not in str(error):
            raise


def tune(problem: Problem, seconds: float, threads: int) -> int:
    """Returns its number of trials. The batch of trials that is under way at the deadline counts too."""
    tensors, database = define(problem), ms.database.MemoryDatabase()
    function, chosen = te.create_prim_func(tensors), llvm_target(host_target()).export()
    target = tvm.target.Target(
        {key: chosen[key] for key in ("kind", "mtriple", "mcpu")} | {"num-cores": threads}
    )
    with tempfile.TemporaryDirectory() as folder, _until_the_deadline():
        ms.tune_tir(
            function,
            target,
            folder,
            max_trials_global=1 << 20,
            database=database,
            space=ms.space_generator.PostOrderApply(sch_rules="llvm", postprocs="llvm", mutator_probs="llvm"),
            builder=ms.builder.LocalBuilder(
                max_workers=threads, timeout_sec=120, initializer=import_tvm_quickly
            ),
            measure_callbacks=[*ms.measure_callback.MeasureCallback.create("default"), _Deadline(seconds)],
            num_tuning_cores=threads,
        )
    built = tvm.compile(ms.tir_integration.compile_tir(database, function, target).mod, target).jit()
    rng = np.random.default_rng(0)
    arrays = [tvm.runtime.tensor(random_array(rng, tuple(map(int, t.shape)), str(t.dtype))) for t in tensors]
    _best[:] = [functools.partial(built["main"], *arrays)]
    return len(database.get_all_tuning_records())


def burst() -> float:
    return timing.burst(timing.wall_clock(_best[0]), 0.025)

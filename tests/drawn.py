"""Seeded random problems, configs and operands."""

import dataclasses
import os
from random import Random

import numpy as np

import convsmith as cs
from convsmith.compiler.checking import case_for, error_bound, random_array, random_operands
from convsmith.core.layout import Layout
from convsmith.core.problem import ACTIVATIONS, is_quantized
from convsmith.runtime.gpu.target import Device, GpuTarget
from convsmith.schedules import gpu
from convsmith.schedules.algorithm import Job

IS_LONG = bool(os.environ.get("CONVSMITH_LONG"))
# CONVSMITH_SEEDS=100:200 draws other and more cases.
USUAL_SEEDS = "0:2" if IS_LONG else "0:1"
SEEDS = range(*map(int, os.environ.get("CONVSMITH_SEEDS", USUAL_SEEDS).split(":")))
LAYOUTS = ["channels_last"] * 4 + ["channels_first"] * 3 + ["NCHW4c", "NCHW8c", "NCHW16c"]
CHANNELS = [1, 1, 2, 3, 4, 4, 5, 8, 12, 15, 16, 17, 24, 33, 64, 70]
GPU_KINDS = [
    (algorithm, direction, dtype)
    for algorithm in gpu.ALGORITHMS
    for direction in algorithm.directions
    for dtype in ["float32", "float16", "bfloat16", *["int8", "narrow"] * (direction == "forward")]
    if dtype != "float32" or "tensor_cores" not in algorithm.name
]
OPENCL_KINDS = [kind for kind in GPU_KINDS if "tensor_cores" not in kind[0].name]


def kind_name(value):
    return getattr(value, "name", None)


def draw_problem(rng, direction, dtype):
    """For integers, `dtype` is "int8"; or "narrow", with 4-bit operands and 16-bit and float results."""
    rank, layout = rng.choice([1, 2, 2, 2, 3]), rng.choice(LAYOUTS)
    groups, inputs, outputs = (
        rng.choice([1, 1, 1, 2, 3, 8, 17, 40]),
        rng.choice(CHANNELS),
        rng.choice(CHANNELS),
    )
    plain = rng.random() < 0.15
    sizes = [rng.randint(1, [0, 70, 20, 8][rank]) for _ in range(rank)]
    kernel = [1 if plain else rng.choice([1, 2, 3, 3, 3, 3, 4, 5, 7] + [35] * (rank == 1)) for _ in sizes]
    forward, quantized = direction == "forward", dtype in ("int8", "narrow")
    operands, results = ["uint8", "int8"], ["int32", *["uint8", "int8"] * forward]
    if dtype == "narrow":
        operands, results = (
            [*operands, "uint4", "int4"],
            [*results, "int16", "int16", "float32", *["int4"] * forward],
        )
    out_dtype = rng.choice(results) if quantized else None
    activations = {None: ACTIVATIONS, "float32": ACTIVATIONS, "int32": ["relu"], "int16": ["relu"]}.get(
        out_dtype, ["relu", "relu6"]
    )
    return cs.Problem(
        Layout.named(layout).shape(rng.choice([1, 1, 2, 3]), groups * inputs, sizes),
        (groups * outputs, inputs, *kernel),
        stride=[rng.choice([1, 1, 1, 1, 2, 2, 3]) for _ in sizes],
        padding=0
        if plain or rng.random() < 0.2
        else [(rng.randint(-1, k), rng.randint(-1, k)) for k in kernel],
        dilation=[rng.choice([1, 1, 1, 1, 2, 3]) for _ in sizes],
        groups=groups,
        direction=direction,
        layout=layout,
        dtype=rng.choice(["uint8", *operands]) if quantized else dtype,
        w_dtype=rng.choice([*operands, operands[-1]]) if quantized else None,
        out_dtype=out_dtype,
        flip=rng.random() < 0.2,
        activation=rng.choice(activations) if direction != "backward_weight" and rng.random() < 0.4 else None,
        residual=forward and not quantized and rng.random() < 0.3,
    )


def draw_config(rng, algorithm, job):
    while True:
        config = algorithm.default(job)
        config |= {
            name: rng.choice(values) for name, values in algorithm.space(job).items() if rng.random() < 0.6
        }
        if not algorithm.fault(job, config):
            return config


def draw_case(rng, problem, seed):
    first, second, options = random_operands(problem, numbers := np.random.default_rng(seed))
    if is_quantized(problem) and rng.random() < 0.6:
        zero_points = random_array(numbers, problem.w_shape[:1], problem.w_dtype)
        options["quant"] = dataclasses.replace(options["quant"], w_zero_point=zero_points)
    return case_for(problem, first, second, options)


def draw_gpu_trial(target, algorithm, direction, dtype, seed, most_flops=3e7):
    """A job, a config and a case. Defaults are worked out as for a CPU device or a GPU, whatever is there."""
    rng = Random(f"{target} {algorithm.name} {direction} {dtype} {seed}")
    device = Device.of(GpuTarget.named(target))
    lanes = rng.choice([0, 0, 8]) if target == "opencl" else 0
    limits = dataclasses.replace(device.limits, cpu_lanes=lanes, units=rng.choice([1, 4, 80]))
    while True:
        try:
            job = Job(draw_problem(rng, direction, dtype), Device(device.target, limits), reproducible=False)
        except cs.Error:
            continue
        if job.problem.flops < most_flops and job.geometry.taps < 100 and not algorithm.refusal(job):
            break
    assert algorithm.fault(job, algorithm.default(job)) is None
    config = draw_config(rng, algorithm, job)
    print(job.problem, algorithm.name, config, flush=True)
    return job, config, draw_case(rng, job.problem, seed)


def check_gpu_kernel(kernel, case):
    case.check(kernel, fast_math=False)
    if case.problem.direction == "backward_weight":
        dy, layout = case.second.astype("float64"), Layout.named(case.problem.layout)
        channels = case.problem.w_shape[0]
        by_channel = dy.swapaxes(0, 1) if layout.channels_first else np.moveaxis(dy, -1, 0)
        if layout.block:
            by_channel = np.moveaxis(dy, (1, -1), (0, 1)).reshape(-1, dy[:, 0, ..., 0].size)[:channels]
        expected = by_channel.reshape(channels, -1).sum(axis=1)
        db = kernel(case.first, case.second, with_bias=True)[1]
        assert (
            np.abs(db.astype("float64") - expected).max()
            <= error_bound(case.problem, False) * np.abs(expected).max()
        )


def seeds(quick, long):
    """So many for each of SEEDS."""
    each = long if IS_LONG else quick
    return range(SEEDS.start * each, SEEDS.stop * each)

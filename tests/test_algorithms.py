"""Every algorithm, on drawn shapes, layouts, targets, configs and thread counts, against the reference."""

import math
from random import Random

import guarded
import numpy as np
import pytest
from drawn import SEEDS, draw_case, draw_config, draw_problem
from helpers import RUNNABLE, kernel_of, kernel_with, reworded, workload

import convsmith as cs
from convsmith.compiler.checking import case_for, error_bound, random_case, random_operands
from convsmith.compiler.lowering import lower
from convsmith.core.elements import HALF_TYPES
from convsmith.core.hardware import TARGETS, Machine
from convsmith.core.problem import is_quantized
from convsmith.schedules.algorithm import Job
from convsmith.schedules.cpu import ALGORITHMS

KINDS = [
    pytest.param(
        *(algorithm, direction, dtype, seed),
        id=f"{direction}-{dtype}-{algorithm.name}-{seed}",
        marks=[pytest.mark.long] * (dtype != "float32" and direction == "backward_data"),
    )
    for algorithm in ALGORITHMS
    for direction in algorithm.directions
    for dtype in ["float32", "half", *["int8", "narrow"] * (direction != "backward_weight")]
    for seed in SEEDS[:: 1 if dtype == "float32" else 2]
]


NARROW_FLAGS = [
    pytest.param(flags, marks=pytest.mark.long)
    for flags in (
        "--dt=bf16",
        "--dt=f16 --dir=BWD_D",
        "--dt=bf16 --dir=BWD_W",
        "--dt=s4:u4:s16",
        "--dt=u8:s4:f32",
    )
]


def draw_job(rng, algorithm, direction, dtype):
    while True:
        try:
            problem = draw_problem(rng, direction, rng.choice(HALF_TYPES) if dtype == "half" else dtype)
        except cs.Error:
            continue
        threads, l2 = rng.choice([1, 2, 2, 3, 7, 48]), rng.choice([16, 256, 1024, 2048]) << 10
        job = Job(problem, Machine(TARGETS[rng.choice(RUNNABLE)], "any", threads, 32 << 10, l2))
        if problem.flops < 1e8 and not algorithm.refusal(job):
            return job


@pytest.mark.parametrize(("algorithm", "direction", "dtype", "seed"), KINDS)
def test_drawn_case(algorithm, direction, dtype, seed):
    rng = Random(f"{algorithm.name} {direction} {dtype} {seed}")
    job = draw_job(rng, algorithm, direction, dtype)
    problem, config = job.problem, draw_config(rng, algorithm, job)
    print(problem, job.machine, config, flush=True)
    assert algorithm.fault(job, algorithm.default(job)) is None
    assert all(map(math.isfinite, algorithm.features(job, config).values()))
    case = draw_case(rng, problem, seed)
    kernel = kernel_of(lower(job, algorithm, config))

    ways = [*map(guarded.on_threads, (1, 2, 7)), *(guarded.shuffled(threads, rng) for threads in (1, 3, 64))]
    results = [guarded.run(kernel, case, way, at_end=number % 2) for number, way in enumerate(ways)]
    assert case.error(results[0]) <= error_bound(problem, fast_math=algorithm.name == "winograd")
    assert all(np.array_equal(result, results[0]) for result in results)
    if direction != "backward_weight":  # any batch, without a new build
        images = np.array(
            [0, problem.batch - 1, 0, 0][: rng.choice([n for n in (1, 2, 4) if n != problem.batch])]
        )
        residual = case.options["residual"][images] if problem.residual else None
        bound = kernel.bind(case.second, case.options["bias"], quant=case.options.get("quant"))
        assert np.array_equal(bound(case.first[images], residual=residual), results[0][images])
        out = bound(case.first[images], residual=residual, out=np.zeros_like(results[0][images]))
        assert np.array_equal(out, results[0][images])


@pytest.mark.parametrize("algorithm", ["direct", "general"])
def test_spare_outputs_of_a_strided_gradient_read_nothing(algorithm):
    problem = cs.Problem.parse("--dir=BWD_D mb1ic1iw14oc70ow5kw1sw3pw1")
    case = random_case(problem)
    assert (
        case.error(guarded.run(kernel_with(problem, algorithm), case, guarded.on_threads(1), at_end=True))
        < 1e-6
    )


def test_transposing_known_zeros_builds():
    problem = cs.Problem.parse(
        "--dir=BWD_D --layout=channels_first --activation=leaky_relu "
        "g2mb2ic66ih17iw9oc24oh8ow7kh2kw3sh2sw1ph0pw0"
    )
    assert "zmm" in kernel_with(problem, "col2im", "avx512", pixels=8, vectors=3, bands=1, unroll=4).source()


@pytest.mark.parametrize(
    "flags", ["--dir=FWD_I", "--dir=BWD_D", "--dir=BWD_W", "--dir=FWD_I --dt=s8:s8:s32", *NARROW_FLAGS]
)
@pytest.mark.parametrize("problem", workload("edges"), ids=lambda problem: problem.name)
def test_default_on_edge_shapes(problem, flags):
    problem = reworded(problem, flags)
    error = random_case(problem).check(cs.compile(problem, fast_math=False), fast_math=False)
    assert error <= {"float16": 2e-3, "bfloat16": 8e-3}.get(problem.dtype, 2e-5)


@pytest.mark.parametrize(
    ("algorithm", "descriptor"),
    [
        ("direct", "ic5ih9oc20kh3ph1"),
        ("im2col", "ic5ih9oc20kh3ph1"),
        ("col2im", "ic5ih9oc3kh3ph1"),
        ("general", "ic5ih9oc20kh3ph1"),
        ("first_layer", "ic3ih12oc20kh3sh2ph1"),
        ("pointwise", "ic5ih9oc20kh1"),
        ("depthwise", "g19ic19ih9oc19kh3dh1ph2"),
        ("depthwise", "g4ic4iw90oc4kw35pw3"),
        ("narrow_groups", "g6ic18ih9oc12kh3ph1"),
        ("direct", "--dir=BWD_D ic5ih9oc20kh3sh2ph1"),
        ("direct", "--dir=BWD_W ic5ih10oc20kh3sh2"),
        ("depthwise", "--dir=BWD_W g19ic19ih23oc19kh3sh2"),
    ],
)
@pytest.mark.parametrize("layout", ["channels_last", "channels_first"])
@pytest.mark.long
def test_nan_reaches_only_the_outputs_whose_window_holds_it(algorithm, descriptor, layout):
    problem = cs.Problem.parse(descriptor, layout=layout)
    kernel = cs.compile(problem, algorithm=algorithm, fast_math=False)
    for place in (0.3, 0.999999):
        first, second, options = random_operands(problem, np.random.default_rng(0))
        first.flat[int(first.size * place)] = np.nan
        expected = case_for(problem, first, second, options).lowest
        assert np.array_equal(np.isnan(kernel(first, second, **options)), np.isnan(expected))


@pytest.mark.parametrize("descriptor", ["mb48ic16ih64oc16kh3ph1", "mb8ic16id16oc16kd3pd1"])
def test_winograd_weight_gradient_keeps_to_the_bound_on_long_positive_sums(descriptor):
    problem = cs.Problem.parse(f"--dir=BWD_W {descriptor}")
    x, dy, _ = random_operands(problem, np.random.default_rng(0))
    assert (
        case_for(problem, np.abs(x), np.abs(dy), {}).check(cs.compile(problem, algorithm="winograd")) < 5e-5
    )


@pytest.mark.parametrize(
    "descriptor", ["mb1ic256id8oc16kd3pd1", "mb1ic1024ih12oc16kh3ph1", "mb1ic512ih12oc16kh5"]
)
def test_largest_winograd_tiles_keep_to_the_bound_on_positive_data(descriptor):
    problem = cs.Problem.parse(descriptor)
    size = 7 - problem.w_shape[-1]
    sizes = {f"tile_{axis}": size for axis in "dhw"[-len(problem.stride) :]}
    first, second, options = random_operands(problem, np.random.default_rng(0))
    assert (
        case_for(problem, np.abs(first), second, options).check(kernel_with(problem, "winograd", **sizes))
        < 5e-5
    )


@pytest.mark.parametrize(
    ("algorithm", "descriptor", "knobs"),
    [
        ("winograd", "ic9ih21oc20kh3sh2ph1", {"tile_h": 4, "tile_w": 5}),
        ("winograd", "ic9ih17oc20kh7ph3", {"tile_h": 3, "tile_w": 4}),
        ("winograd", "ic9iw90oc20kw15dw1pw14", {"tile_w": 4}),
        ("winograd", "--dir=BWD_D ic9ih21oc20kh5sh2ph2", {"tile_h": 3, "tile_w": 4}),
        ("winograd", "--dir=BWD_W ic9ih21oc20kh7sh2ph3", {"tile_h": 3, "tile_w": 2}),
        ("winograd", "mb5ic9ih5oc20kh3ph1", {"images": 3, "bands": 1}),
        ("direct", "mb5ic9ih3oc20kh3ph1", {"images": 3, "bands": 1, "pixels": 3, "vectors": 2}),
        ("pointwise", "--dt=s8:s8:s32 mb5ic9ih2oc20kh1", {"images": 2, "bands": 1}),
        ("subpixel", "--dir=BWD_D g2ic6ih19oc10kh7sh3ph2", {}),
        ("input_lanes", "g2ic64ih11oc6kh3ph1", {}),
        ("input_lanes", "--dir=BWD_W mb3ic40ih2oc21kh1", {}),
        ("pointwise", "--dir=BWD_W g6mb3ic30ih7oc42kh1", {"groups": 3, "images": 2, "bands": 1}),
        ("direct", "--dt=u8:s8:u8 g2ic24ih7oc40kh3ph1", {"pixels": 7, "vectors": 2}),
        ("direct", "--dt=s8:u8:s32 ic8id5ih6iw8oc20kd3kh5kw3sh2dd1pd2ph2pw1", {"pixels": 4, "vectors": 1}),
        ("first_layer", "ic4ih20oc20kh8sh4", {}),
        ("pointwise", "--dir=BWD_W mb5ic70ih23oc150kh1", {"splits": 2, "bands": 3, "stream": 1}),
        ("direct", "--dir=BWD_W mb5ic70ih13oc20kh3ph1", {"splits": 3, "stage": "x+dy"}),
        ("depthwise", "--dir=BWD_W g256mb2ic256ih17oc256kh3sh2ph1", {}),
        ("depthwise", "--dt=s8:u8:s32 g19ic19ih11oc38kh5ph2", {"tap_rows": 2}),
    ],
)
@pytest.mark.long
def test_ways_that_few_drawn_cases_take(algorithm, descriptor, knobs):
    problem = cs.Problem.parse(descriptor)
    case, kernel = draw_case(Random(0), problem, 0), kernel_with(problem, algorithm, **knobs)
    error = case.error(guarded.run(kernel, case, guarded.on_threads(2), at_end=True))
    assert error <= (0 if is_quantized(problem) else 2e-5)


def test_a_data_gradient_whose_window_is_a_whole_large_volume():
    problem = cs.Problem.parse("--dir=BWD_D mb1ic1id192oc1kd192")
    w = np.random.default_rng(0).standard_normal(problem.w_shape, "float32")
    kernel = cs.compile(problem, algorithm="general")
    assert np.array_equal(kernel(np.full(problem.y_shape, 2, "float32"), w).ravel(), 2 * w.ravel())


def test_a_window_far_longer_than_dy_is_summed_over_dy():
    problem = cs.Problem((1, 1, 96, 96, 96), (2, 1, 95, 96, 96), direction="backward_data")
    rng = np.random.default_rng(0)
    dy, w = rng.standard_normal(problem.y_shape, "float32"), rng.standard_normal(problem.w_shape, "float32")
    wanted = np.zeros(problem.x_shape)
    for place in range(2):
        wanted[0, :, place : place + 95] += np.tensordot(dy[0, :, place, 0, 0], w, 1)
    np.testing.assert_allclose(cs.compile(problem, algorithm="general")(dy, w), wanted, atol=1e-5)

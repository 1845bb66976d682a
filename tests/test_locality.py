"""An output depends on its own window alone, whatever lies outside it."""

import math
from random import Random

import guarded
import numpy as np
import pytest
from drawn import SEEDS, draw_config
from helpers import kernel_of, kernel_with, random
from onnx_models import Builder, expected
from test_algorithms import draw_job

import convsmith as cs
from convsmith.compiler.checking import case_for, error_bound, random_operands
from convsmith.compiler.lowering import lower
from convsmith.core.layout import Layout
from convsmith.ops import reference
from convsmith.schedules.cpu import ALGORITHMS

KINDS = [
    pytest.param(
        *(algorithm, direction, dtype, seed),
        id=f"{direction}-{dtype}-{algorithm.name}-{seed}",
        marks=[pytest.mark.long] * (algorithm.name != "winograd"),
    )
    for algorithm in ALGORITHMS
    for direction in algorithm.directions
    for dtype in ["float32", *["bfloat16", "float16"] * (algorithm.name == "winograd")]
    for seed in SEEDS[:: 1 if algorithm.name == "winograd" else 2]
]


def channel_axes(problem, rank):
    layout = Layout.named(problem.layout)
    return (1, rank - 1) if layout.block else (1,) if layout.channels_first else (rank - 1,)


def hostile(rng, problem, image):
    """The image with one wild element, and with a region that is very loud, very quiet or silent."""
    is_half = image.dtype == "float16"
    for value in (np.nan, np.inf, 1e3 if is_half else 9.96921e36, 30 if is_half else 1e4):
        for place in (0, rng.randrange(image.size)):
            spoiled = image.copy()
            spoiled.flat[place] = value
            yield spoiled
    axes = [axis for axis in range(1, image.ndim) if axis not in channel_axes(problem, image.ndim)]
    for factor in (0, 1e-3, 30, 100 if is_half else 1e6):
        scaled = image.astype("float32")
        along = np.moveaxis(scaled, rng.choice(axes), 0)
        along[: rng.randint(1, len(along))] *= factor
        yield scaled.astype(image.dtype)


def assert_local(problem, result, first, second):
    """Each pixel, or each tap of a weight gradient, is held to its own sum of |x * w|."""
    with np.errstate(all="ignore"):
        right, scale = (reference.sums(problem, f(first), f(second), None) for f in (np.asarray, np.abs))
        is_clean, result = np.isfinite(scale), result.astype("float64")
        axes = (0, 1) if problem.direction == "backward_weight" else channel_axes(problem, result.ndim)
        allowed = error_bound(problem) * np.where(is_clean, scale, 0).max(axes, keepdims=True)
        allowed = allowed + (2.0**-24 if problem.dtype == "float16" else 0)
        fits = scale < (6e4 if problem.dtype == "float16" else 3e38)
        assert (np.abs(result - right) <= allowed)[fits].all()
    if problem.direction != "backward_weight":
        assert not np.isfinite(result[~is_clean]).any()


def plain_case(problem):
    first, second, options = random_operands(problem, np.random.default_rng(0))
    return first, second, {"bias": np.zeros_like(options["bias"])} if "bias" in options else {}


@pytest.mark.parametrize(("algorithm", "direction", "dtype", "seed"), KINDS)
def test_drawn_case(algorithm, direction, dtype, seed):
    rng = Random(f"local {algorithm.name} {direction} {dtype} {seed}")
    while (job := draw_job(rng, algorithm, direction, dtype)).problem.activation or job.problem.residual:
        pass
    problem, config = job.problem, draw_config(rng, algorithm, job)
    print(problem, job.machine, config, flush=True)
    kernel, (first, second, options) = kernel_of(lower(job, algorithm, config)), plain_case(problem)
    pairs = [(each, second) for each in hostile(rng, problem, first)]
    if direction == "backward_weight":
        pairs += [(first, each) for each in hostile(rng, problem, second) if np.isfinite(each).all()]
    for pair in pairs:
        with np.errstate(all="ignore"):
            case = case_for(problem, *pair, options)
        ways = guarded.on_threads(2), guarded.shuffled(3, rng)
        results = [guarded.run(kernel, case, way, at_end=number) for number, way in enumerate(ways)]
        assert results[0].tobytes() == results[1].tobytes()
        assert_local(problem, results[0], *pair)


@pytest.mark.parametrize(
    ("algorithm", "descriptor"),
    [
        ("subpixel", "--dir=BWD_D mb1ic3ih20oc16kh3sh2ph1"),
        ("winograd", "mb1ic16ih9oc16kh3ph1"),
        pytest.param("winograd", "--dir=BWD_D mb1ic9ih21oc20kh5sh2ph2", marks=pytest.mark.long),
        pytest.param("winograd", "--dir=BWD_W mb1ic16ih9oc16kh3", marks=pytest.mark.long),
    ],
)
def test_kernels_for_any_size(algorithm, descriptor):
    typical = cs.Problem.parse(descriptor, layout="channels_last")
    kernel = cs.compile(typical, algorithm=algorithm, any_size=True)
    for sizes in ([7, 30], [23, 5]):
        first, second, _ = plain_case(problem := typical._resized(sizes))
        for spoiled in hostile(Random(0), problem, first):
            shape = problem.x_shape if problem.direction == "backward_data" else None
            result = kernel(spoiled, second, **{"out": np.empty(shape, "float32")} if shape else {})
            assert_local(problem, result, spoiled, second)


def test_masked_taps_and_weak_channels_hide_nothing():
    problem = cs.Problem.parse("mb1ic16iw64oc16kw3pw1", layout="channels_last")
    kernel, x, w = kernel_with(problem, "winograd", tile_w=4), random(1, 64, 16), random(16, 16, 3)
    causal, loud = w * [1, 1, 0], x * np.where(np.arange(64) < 32, 1, 1e7)[:, None]
    weak, offset = w * np.where(np.arange(16), 1, 1e-15)[:, None], np.where(np.arange(16), loud, 1e12)
    for pair in ((loud, causal), (offset, weak)):
        first, second = (each.astype("float32") for each in pair)
        assert_local(problem, kernel(first, second), first, second)


def test_a_window_of_zeros_or_padding_gives_exactly_the_bias():
    x, w, bias = random(1, 12, 12, 32), random(32, 32, 3, 3), random(32)
    x[:, :, :5] = 0
    y = cs.conv(x, w, bias, padding=3, layout="channels_last", algorithm="winograd")
    assert (y[:, 0] == bias).all() and (y[:, :, :6] == bias).all()


def test_a_fused_and_exported_network_keeps_no_data_in_its_window(tmp_path):
    net = Builder()
    x = net.LeakyRelu(net.input("x", [1, 32, 20, 20]))
    model = net.model(net.Relu(net.Add(net.conv(x, 32, 32), x)))
    network = cs.load(cs.export(cs.compile_network(model), tmp_path / "net")).network
    assert "winograd" in network.summary()
    feeds = {"x": random(1, 32, 20, 20)}
    (clean,), outside = expected(model, feeds), np.ones((20, 20), bool)
    outside[8:11, 8:11] = False
    for fill in (math.nan, 9.96921e36):
        feeds["x"][0, 3, 9, 9] = fill
        assert np.abs(network(**feeds)[0] - clean)[..., outside].max() < 1e-4

"""16-bit floats, 4-bit operands, and 16-bit and float32 results of integers, against PyTorch and by hand."""

import copy
import itertools

import ml_dtypes
import numpy as np
import pytest
from helpers import RUNNABLE, assert_close, kernel_with, random
from test_c_library import STRICT, run_example

import convsmith as cs
from convsmith.compiler.checking import case_for, random_case
from convsmith.ops.geometry import Geometry
from convsmith.schedules.cpu.winograd_tiles import Tiling

HALVES = {"float16": 2e-3, "bfloat16": 8e-3}
TARGETS = list(dict.fromkeys([RUNNABLE[0], *RUNNABLE[-2:]]))


@pytest.mark.parametrize("dtype", HALVES)
def test_pytorchs_halves_in_all_directions(torch, dtype):
    x, w, dy = (
        torch.from_numpy(random(*s)).to(getattr(torch, dtype))
        for s in ((2, 6, 7, 7), (8, 6, 3, 3), (2, 8, 7, 7))
    )
    wide = [each.double().requires_grad_() for each in (x, w)]
    y = torch.nn.functional.conv2d(*wide, padding=1)
    found = (
        cs.conv(x, w, padding=1),
        cs.conv_backward_data(dy, w, x.shape, padding=1),
        cs.conv_backward_weight(x, dy, w.shape, padding=1),
    )
    for got, expected in zip(found, (y.detach(), *torch.autograd.grad(y, wide, dy.double())), strict=True):
        assert got.dtype == x.dtype
        assert_close(got.double(), expected, HALVES[dtype])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_is_widened_and_rounded_as_numpy_does(dtype, target):
    """1.5 times each value meets ties, denormals and overflow. AVX-512's bfloat16 flushes denormals."""
    x = np.arange(2**16, dtype="uint16").view(dtype).reshape(1, -1, 16)
    y = cs.conv(x, np.full((16, 1, 1), 1.5, dtype), groups=16, layout="channels_last", target=target)
    with np.errstate(all="ignore"):
        expected = (x.astype("float32") * 1.5).astype(dtype).astype("float32")
    counts = ~(np.abs(expected) < 1.2e-38) | (target != "avx512-bf16" or dtype == "float16")
    assert np.array_equal(y.astype("float32")[counts], expected[counts], equal_nan=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("x_type", "w_type"), [("uint8", "int4"), ("int4", "uint4")])
def test_the_extremes_of_four_bits_are_exact(x_type, w_type, target):
    kernel = cs.compile(
        cs.Problem((1, 9, 64), (16, 64, 3), layout="channels_last", dtype=x_type, w_dtype=w_type),
        target=target,
    )
    ends = [
        (ml_dtypes.iinfo(each).min, ml_dtypes.iinfo(each).max) for each in (x_type, x_type, w_type, w_type)
    ]
    for x, x_zero, w, w_zero in itertools.product(*ends):
        quant = cs.Quant(x_zero_point=x_zero, w_zero_point=w_zero)
        y = kernel(np.full((1, 9, 64), x, x_type), np.full((16, 64, 3), w, w_type), quant=quant)
        assert (y == 192 * (x - x_zero) * (w - w_zero)).all()


def test_only_the_low_half_of_a_byte_counts():
    x, w = (random(*shape, dtype="uint8") for shape in ((1, 16, 9), (8, 16, 3)))
    dirty, clean = ([each.view("int4") for each in pair] for pair in ((x, w), (x & 15, w & 15)))
    assert np.array_equal(cs.conv(*dirty), cs.conv(*(each.astype("int8") for each in clean)))


@pytest.mark.parametrize(("target", "instruction"), [("avx2", "vpmaddubsw"), ("avx512-vnni", "vpdpbusd")])
def test_four_bit_weights_lie_two_to_a_byte(target, instruction):
    kernel = cs.compile(cs.Problem.parse("--dt=u8:s4:s32 mb1ic256ih14oc256kh3sh2ph1"), target=target)
    assert kernel._artefact.packed_bytes < 0.52 * 256 * 256 * 9 and instruction in kernel.source()


@pytest.mark.parametrize("groups", [1, 40])
def test_int16_wraps_and_float32_is_scaled(torch, groups):
    x, w = random(2, 40, 9, 9, dtype="int8"), random(40, 40 // groups, 5, 5, dtype="int8")
    scales, bias = np.linspace(0.5, 2, 40), np.arange(40, dtype="int32") * 3000
    operands = (torch.from_numpy(each.astype("float64")) for each in (x.astype("int32") + 100, w, bias))
    exact = torch.nn.functional.conv2d(*operands, groups=groups).numpy().astype("int64")
    assert np.abs(exact).max() > 2**16
    wrapped = cs.conv(x, w, bias, groups=groups, quant=cs.Quant(x_zero_point=-100, y_dtype="int16"))
    assert wrapped.dtype == "int16" and np.array_equal(wrapped, exact.astype("int16"))
    quant = cs.Quant(x_scale=0.1, x_zero_point=-100, w_scale=scales, y_dtype="float32")
    assert_close(cs.conv(x, w, bias, groups=groups, quant=quant), exact * 0.1 * scales[:, None, None], 1e-6)


def test_an_export_of_all_the_types(tmp_path):
    types = ("f32", "f16", "bf16", "s4:u4:s4", "u8:s4:s32", "u8:s8:s16", "s8:s8:f32")
    problems = [cs.Problem.parse(f"--dt={each} mb1ic8ih6oc8kh3") for each in types]
    out = cs.export(problems, tmp_path / "out")
    assert run_example(out, tmp_path, *STRICT).stdout.count(": ok") == len(types)
    for problem in problems:
        random_case(problem).check(cs.load(out, target="host")[problem])


def test_a_converted_model_under_autocast(torch):
    import convsmith.torch

    nn, x = torch.nn, torch.from_numpy(random(2, 6, 9, 9))
    plain = nn.Sequential(nn.Conv2d(6, 8, 3), nn.Tanh(), nn.ConvTranspose2d(8, 4, 2, 2))
    ours = convsmith.torch.convert(copy.deepcopy(plain))
    with torch.autocast("cpu", torch.bfloat16):
        y = ours(x)
    assert y.dtype == torch.bfloat16 and "PyTorch" not in convsmith.torch.summary(ours)
    assert_close(y.detach().float(), (expected := plain(x)).detach(), 2e-2)
    (y.float().square().sum() + expected.square().sum()).backward()
    for own, right in zip(ours.parameters(), plain.parameters(), strict=True):
        assert own.grad.dtype == torch.float32
        assert_close(own.grad, right.grad, 3e-2)


@pytest.mark.long
def test_a_float16_model_as_a_network(torch, tmp_path):
    nn, x = torch.nn, torch.from_numpy(random(1, 3, 12, 12)).half()
    layers = (
        nn.Conv2d(3, 8, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.Flatten(),
        nn.Linear(72, 5),
    )
    model = nn.Sequential(*layers).half()
    torch.onnx.export(model, (x,), tmp_path / "half.onnx", dynamo=False)
    (y,) = (network := cs.compile_network(tmp_path / "half.onnx"))(x.numpy())
    assert y.dtype == "float16"
    assert_close(y, model.double()(x.double()).detach(), 2e-3)
    assert ": ok" in run_example(cs.export(network, tmp_path / "out"), tmp_path).stdout


@pytest.mark.parametrize("inputs", [974, 975])
def test_winograd_on_four_bits_is_exact_up_to_its_limit(inputs):
    problem = cs.Problem(
        (1, 6, 6, inputs), (8, inputs, 3, 3), layout="channels_last", dtype="uint8", w_dtype="int4"
    )
    if inputs > 974:
        assert "overflow" in Tiling(Geometry.of(problem), (4, 4)).fault
        return
    kernel, signs = kernel_with(problem, "winograd", tile_h=4, tile_w=4), np.array([1, 0, -1, 0, 1, 0])
    worst = np.broadcast_to(255 * (np.outer(signs, signs) > 0)[..., None], problem.x_shape).astype("uint8")
    for x in (worst, np.full_like(worst, 255)):
        case_for(problem, x, np.full(problem.w_shape, -8, "int4"), {"quant": cs.Quant(w_zero_point=7)}).check(
            kernel
        )

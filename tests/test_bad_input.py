import numpy as np
import pytest
from helpers import assert_close, random

import convsmith as cs
from convsmith.compiler import kernels
from convsmith.core import hardware
from convsmith.ops import reference

X, W = random(2, 4, 8, 8), random(6, 4, 3, 3)
PROBLEM = cs.Problem(X.shape, W.shape)
EXPECTED = reference.sums(PROBLEM, X, W)


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": X[0, 0]}, ValueError, r"x has shape \(8, 8\); expected"),
        ({"x": X[:, :3]}, ValueError, r"x has shape \(2, 3, 8, 8\).*expected \(2, 4, 8, 8\)"),
        ({"x": X[:, :, :2]}, ValueError, "kernel spans 3"),
        ({"x": X[:, :, :0]}, ValueError, "only the batch to be 0"),
        ({"x": X.tolist()}, TypeError, "x is of type list"),
        ({"x": X.astype("float64")}, TypeError, "float64.*expected float32"),
        ({"x": X.astype("float16")}, TypeError, "float16 and float32"),
        ({"w": W[0]}, ValueError, "w has shape .* expected 4 axes"),
        ({"w": W.astype("int8")}, TypeError, "float32 and int8"),
        ({"bias": random(5)}, ValueError, r"bias has shape \(5,\); expected \(6,\)"),
        ({"bias": np.zeros(6)}, TypeError, "bias holds float64; expected float32"),
        ({"groups": 4}, ValueError, "groups is 4; expected a divisor"),
        ({"groups": 0}, ValueError, "groups is 0; expected at least 1"),
        ({"stride": 0}, ValueError, "stride is 0"),
        ({"stride": 1.5}, TypeError, "stride is 1.5; expected an integer"),
        ({"dilation": (1, 1, 1)}, ValueError, "dilation is .* 2 axes"),
        ({"padding": -1}, ValueError, "padding is -1"),
        ({"padding": "full"}, ValueError, "padding is 'full'"),
        ({"padding": [(1, 2, 3), 1]}, ValueError, "padding holds"),
        ({"layout": "HWCN"}, ValueError, "layout is 'HWCN'"),
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
        ({"residual": X}, ValueError, r"residual has shape .* expected \(2, 6, 6, 6\)"),
        ({"quant": cs.Quant()}, ValueError, "quant was given"),
        ({"quant": {}}, TypeError, "quant is {}"),
        ({"target": "tpu"}, ValueError, "target is 'tpu'"),
        ({"workspace_limit": -1}, ValueError, "workspace_limit is -1"),
        ({"records": 3}, TypeError, "records is 3"),
        ({"out": X}, ValueError, "out has shape"),
        ({"out": np.zeros((2, 6, 6, 6))}, TypeError, "out holds float64"),
        ({"out": np.broadcast_to(np.float32(0), (2, 6, 6, 6))}, ValueError, "out is read-only"),
    ],
)
def test_refused_before_anything_is_built(monkeypatch, change, kind, message):
    monkeypatch.setattr(kernels, "kernel_for", lambda request: pytest.fail("a kernel was asked for"))
    with pytest.raises(kind, match=message) as caught:
        cs.conv(**{"x": X, "w": W} | change)
    assert isinstance(caught.value, cs.Error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "fft"}, "algorithm is 'fft'.*direct"),
        ({"algorithm": "depthwise"}, "depthwise refuses .* 4 input channels"),
        ({"algorithm": "winograd", "fast_math": False}, "fast_math is off"),
        ({"algorithm": "im2col", "workspace_limit": 8}, "workspace_limit is 8, but im2col needs"),
    ],
)
def test_impossible_choice(options, message):
    with pytest.raises(cs.Error, match=message):
        cs.compile(PROBLEM, **options)


def unaligned(array):
    moved = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def off_the_cache_line(array):
    moved = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    moved[...] = array
    return moved


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


DISGUISES = [
    unaligned,
    off_the_cache_line,
    np.asfortranarray,
    lambda array: np.repeat(array, 2, -1)[..., ::2],
    lambda array: array[..., ::-1].copy()[..., ::-1],
    lambda array: array.astype(">f4"),
]


@pytest.mark.parametrize("disguise", [*DISGUISES, read_only])
def test_awkward_inputs(disguise):
    assert_close(cs.conv(disguise(X), disguise(W), disguise(np.ones(6, "float32"))), EXPECTED + 1)
    out = np.empty(EXPECTED.shape, "float32")
    assert_close(cs.compile(PROBLEM).bind(disguise(W))(disguise(X), out=out), EXPECTED)


@pytest.mark.parametrize("disguise", DISGUISES)
def test_awkward_out(disguise):
    out = disguise(np.full(EXPECTED.shape, np.nan, "float32"))
    assert cs.compile(PROBLEM).bind(W)(X, out=out) is out
    assert_close(out, EXPECTED)


def test_bound_call_checks_its_arguments():
    run, out = cs.compile(PROBLEM).bind(W), np.empty(EXPECTED.shape, "float32")
    for x, keywords, message in [
        (X[:1], {}, r"out has shape .* expected \(1, "),
        (X.reshape(2, 4, 4, 16), {}, "x has shape"),
        (X.view("int32"), {}, "x holds int32"),
        (None, {}, "x is of type NoneType"),
        (X, {"residual": out.copy()}, "residual was given"),
        (X, {"out": read_only(out)}, "read-only"),
    ]:
        with pytest.raises(cs.Error, match=message):
            run(x, **{"out": out} | keywords)


def test_out_may_not_overlap_an_input():
    memory, w = random(2 * X.size), random(4, 4, 1, 1)
    x, out = memory[: X.size].reshape(X.shape), memory[X.size - 1 : -1].reshape(X.shape)
    before = memory.copy()
    for call in (
        lambda: cs.conv(x, w, out=x),
        lambda: cs.conv(X, w, residual=out, out=out),
        lambda: cs.compile(cs.Problem(X.shape, w.shape)).bind(w)(x, out=out),
    ):
        with pytest.raises(ValueError, match="out overlaps"):
            call()
    assert np.array_equal(memory, before)


def test_empty_batch():
    y = cs.conv(X[:0], W)
    assert y.shape == (0, 6, 6, 6)
    assert cs.conv_backward_data(y, W, X[:0].shape).shape == (0, 4, 8, 8)
    dw, db = cs.conv_backward_weight(X[:0], y, W.shape, with_bias=True)
    assert (dw.shape, dw.any(), db.shape, db.any()) == (W.shape, False, (6,), False)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options", "message"),
    [
        ((2, 1024, 1024, 1024), (1, 1024, 1, 1), {}, r"x has shape .* 2\^31"),
        ((1, 1, 2**15, 2**15), (4, 1, 1, 1), {}, r"y has shape .* 2\^31"),
        ((1, 1, 8), (1, 1, 1), {"stride": 2**31}, r"at most 2\^30"),
    ],
)
def test_sizes_beyond_the_limits_are_refused_by_name(x_shape, w_shape, options, message):
    with pytest.raises(cs.Error, match=message):
        cs.Problem(x_shape, w_shape, **options)


def test_stride_far_larger_than_the_image():
    dx = cs.conv_backward_data(
        np.ones((1, 2, 1, 1, 1), "float32"),
        np.ones((2, 20, 1, 1, 1), "float32"),
        (1, 20, 3, 3, 3),
        stride=10**6,
    )
    assert (dx[0, 0, 0, 0, 0], dx.sum()) == (2, 40)


def test_offsets_beyond_four_gigabytes():
    x = np.zeros((5, 2**14, 2**14, 1), "float32")  # never touched, for the most part
    x[-1, -(2**12), -(2**12)] = 3
    y = cs.conv(x, np.ones((1, 1, 1, 1), "float32"), stride=2**12, layout="channels_last")
    assert (y[-1, -1, -1, 0], y.sum()) == (3, 3)


def test_target_that_cannot_run_here_builds_but_refuses_to_run(monkeypatch):
    hardware.host_target()  # remembered while the CPU still has its flags
    monkeypatch.setattr(hardware, "_cpu_flags", frozenset)
    kernel = cs.compile(cs.Problem((1, 16, 5), (16, 16, 2)), target="avx512")
    assert "zmm" in kernel.source()
    with pytest.raises(cs.Error, match="can't run target avx512: it lacks"):
        kernel(random(1, 16, 5), random(16, 16, 2))


def test_no_tvm_stack_trace_in_a_build_error(monkeypatch):
    from tvm import te

    from convsmith.schedules.cpu.general import General

    monkeypatch.setattr(General, "schedule", lambda *_: te.placeholder((1,))[0, 0] + 1)
    with pytest.raises(cs.Error, match="general failed to build") as caught:
        cs.compile(cs.Problem((1, 1, 77), (1, 1, 1)), algorithm="general")
    assert "\n" not in str(caught.value)
    assert caught.value.__cause__

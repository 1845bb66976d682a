"""The functions, and the NumPy reference, against PyTorch in float64."""

import math

import numpy as np
import pytest
from helpers import assert_close, random
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import convsmith as cs
from convsmith.core.problem import ACTIVATIONS
from convsmith.ops import reference


@st.composite
def geometries(draw):
    rank, groups = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 5]))

    def each(least, most):
        return draw(st.tuples(*[st.integers(least, most)] * rank))

    inputs, outputs, batch = (draw(st.integers(1, most)) for most in (6, 6, 2))
    shapes = (batch, groups * inputs, *each(3, 9)), (groups * outputs, inputs, *each(1, 3))
    options = {"stride": each(1, 3), "padding": each(0, 2), "dilation": each(1, 2), "groups": groups}
    try:
        cs.Problem(*shapes, **options)
    except cs.Error:
        assume(False)
    return *shapes, options


def wide(torch, array):
    return torch.from_numpy(array.astype("float64"))


def torch_conv(torch, x, w, bias=None, **options):
    return getattr(torch.nn.functional, f"conv{x.ndim - 2}d")(x, w, bias, **options)


@settings(max_examples=60)
@given(geometry=geometries(), flip=st.booleans())
@example(
    geometry=((2, 4, 9, 30), (6, 2, 9, 16), {"padding": 1, "dilation": (1, 2), "stride": 2, "groups": 2}),
    flip=True,
)
def test_reference_matches_torch(torch, geometry, flip):
    x_shape, w_shape, options = geometry
    x, w = random(*x_shape), random(*w_shape)
    leaves = [wide(torch, array).requires_grad_() for array in (x, w)]
    y = torch_conv(torch, leaves[0], leaves[1].flip(list(range(2, w.ndim))) if flip else leaves[1], **options)
    dy = random(*y.shape, seed=1)
    dx, dw = torch.autograd.grad(y, leaves, wide(torch, dy))
    cases = {"forward": (x, w, y.detach()), "backward_data": (dy, w, dx), "backward_weight": (x, dy, dw)}
    for direction, (first, second, expected) in cases.items():
        problem = cs.Problem(x_shape, w_shape, direction=direction, flip=flip, **options)
        assert_close(reference.sums(problem, first, second), expected, 1e-12)


@settings(max_examples=12)
@given(geometries())
@pytest.mark.long
def test_gradients_are_adjoint(geometry):
    x_shape, w_shape, options = geometry
    x, w = random(*x_shape), random(*w_shape)
    y = cs.conv(x, w, **options)
    dy = random(*y.shape, seed=1)
    dx = cs.conv_backward_data(dy, w, x_shape, **options)
    dw, db = cs.conv_backward_weight(x, dy, w_shape, with_bias=True, **options)
    products = [np.vdot(a.astype("float64"), b) for a, b in ((y, dy), (x, dx), (w, dw))]
    assert np.ptp(products) <= 1e-5 * np.linalg.norm(y) * np.linalg.norm(dy)
    assert_close(db, dy.sum(axis=(0, *range(2, dy.ndim)), dtype="float64"), 2e-5)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_residual_and_activation(torch, activation):
    x, w, bias, residual = random(2, 5, 9, 9), random(7, 5, 3, 3), random(7), random(2, 7, 9, 9)
    before = torch_conv(torch, *(wide(torch, a) for a in (x, w, bias)), padding=1) + wide(torch, residual)
    got = cs.conv(x, w, bias, padding=1, residual=residual, activation=activation)
    assert np.abs(got - getattr(torch.nn.functional, activation)(before).numpy()).max() < 3e-5


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_over_its_whole_range(torch, activation):
    values = np.concatenate([np.linspace(-120, 120, 4801), [-1e30, 1e30, 1e-30, np.nan]]).astype("float32")
    got = cs.conv(values[None, None], np.ones((1, 1, 1), "float32"), activation=activation)[0, 0]
    expected = getattr(torch.nn.functional, activation)(wide(torch, values)).numpy()
    np.testing.assert_allclose(got, expected, rtol=2e-6, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_named_padding(torch, padding):
    x, w = random(1, 3, 8, 9), random(4, 3, 4, 2)
    expected = torch_conv(torch, wide(torch, x), wide(torch, w), padding=padding, dilation=(1, 3))
    assert_close(cs.conv(x, w, padding=padding, dilation=(1, 3)), expected)


def test_flip_is_numpys_convolution():
    signal, taps = random(50), random(6)
    got = cs.conv(signal[None, None], taps[None, None], padding=5, flip=True)
    assert_close(got[0, 0], np.convolve(signal, taps))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((2, 6, 5, 7), (6, 4, 3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((1, 6, 9), (6, 2, 4), {"stride": 3, "padding": 2, "output_padding": 2, "groups": 3}),
        ((1, 4, 3, 4, 5), (4, 1, 2, 3, 2), {"dilation": 2, "output_padding": (1, 0, 1), "groups": 4}),
    ],
)
def test_transposed(torch, x_shape, w_shape, options):
    arrays = random(*x_shape), random(*w_shape), random(w_shape[1] * options.get("groups", 1))
    function = getattr(torch.nn.functional, f"conv_transpose{len(x_shape) - 2}d")
    expected = function(*(wide(torch, array) for array in arrays), **options).relu()
    assert_close(cs.conv_transpose(*arrays, activation="relu", **options), expected)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last", "NCHW8c"])
@pytest.mark.parametrize("groups", [1, 19])
@pytest.mark.long
def test_gradient_accumulation(layout, groups):
    problem = cs.Problem.parse(f"--dir=BWD_W g{groups}mb3ic19ih7oc19kh3ph1", layout=layout)
    x, dy = random(*problem.x_shape), random(*problem.y_shape, seed=1)
    before = random(*problem.w_shape), random(19)
    gradients = (
        reference.sums(problem, x, dy),
        reference.from_layout(problem, dy, 19).sum((0, 1, 2), "float64"),
    )
    out = tuple(array.copy() for array in before)
    options = {"padding": 1, "groups": groups, "layout": layout, "with_bias": True}
    got = cs.conv_backward_weight(x, dy, problem.w_shape, alpha=0.5, beta=-3, out=out, **options)
    for result, given_out, gradient, old in zip(got, out, gradients, before, strict=True):
        assert result is given_out
        assert_close(result, 0.5 * gradient - 3 * old, 2e-5)


@pytest.mark.parametrize("algorithm", ["pointwise", "general"])
def test_weight_gradient_of_many_tiny_images(algorithm):
    x, dy = random(37, 2, 1, 20), random(37, 2, 1, 33)
    dw, db = cs.conv_backward_weight(
        x, dy, (33, 20, 1, 1), layout="channels_last", with_bias=True, algorithm=algorithm
    )
    assert_close(dw[..., 0, 0], np.einsum("nhwo,nhwi->oi", dy, x, dtype="float64"), 2e-5)
    assert_close(db, dy.sum((0, 1, 2), "float64"), 2e-5)


def test_very_long_window_stays_inside_the_bound():
    x, w = np.abs(random(1, 3, 400_001)), np.abs(random(2, 3, 400_000, seed=1))
    expected = [[np.vdot(x[0, :, i : i + 400_000].astype("float64"), row) for i in (0, 1)] for row in w]
    assert_close(cs.conv(x, w)[0], expected, 1e-6)


def test_long_sums_stay_inside_the_bound():
    x, dy = np.abs(random(64, 4, 128, 128)), np.abs(random(64, 4, 128, 128, seed=1))
    for algorithm in (None, "general"):
        dw, db = cs.conv_backward_weight(x, dy, (4, 1, 1, 1), groups=4, with_bias=True, algorithm=algorithm)
        assert_close(dw.ravel(), (x.astype("float64") * dy).sum((0, 2, 3)), 2e-5)
        assert_close(db, dy.sum((0, 2, 3), "float64"), 2e-5)


def test_torch_tensors_give_a_torch_tensor(torch):
    x, w = torch.randn(2, 4, 6, 6, requires_grad=True), torch.randn(8, 4, 3, 3)
    got = cs.conv(x, w)
    assert isinstance(got, torch.Tensor)
    assert_close(got, torch_conv(torch, x.double(), w.double()).detach())
    assert isinstance(cs.conv_backward_weight(x, got, w.shape), torch.Tensor)


def test_channels_last_memory_runs_without_a_copy(torch, monkeypatch):
    x, w = torch.randn(2, 16, 6, 6).to(memory_format=torch.channels_last), torch.randn(8, 16, 3, 3)
    plain, copied = cs.runtime.arrays.plain, []
    monkeypatch.setattr(cs.runtime.arrays, "plain", lambda a: copied.append(plain(a) is not a) or plain(a))
    got = cs.conv(x, w, padding=1)
    assert copied
    assert not any(copied)
    assert got.is_contiguous(memory_format=torch.channels_last)
    assert_close(got, torch_conv(torch, x.double(), w.double(), padding=1))


def test_any_dlpack_producer():
    class Producer:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x, w = random(1, 2, 9), random(3, 2, 3)
    assert np.array_equal(cs.conv(Producer(x), Producer(w)), cs.conv(x, w))


@pytest.mark.parametrize("activation", ["gelu", "silu", "sigmoid"])
def test_far_below_zero_an_activation_is_zero_and_never_a_denormal(activation):
    x = -np.concatenate([np.linspace(1, 100, 4000), np.geomspace(100, 3e38, 96)]).astype("float32")
    y = np.abs(cs.conv(x[None, None], np.ones((1, 1, 1), "float32"), activation=activation)).ravel()
    assert not y[x <= -100].any()
    assert y[y != 0].min() >= np.finfo("float32").tiny


def test_gelu_is_as_accurate_as_float32_allows():
    x = np.linspace(-15, 15, 30001, dtype="float32")
    y = cs.conv(x[None, None], np.ones((1, 1, 1), "float32"), activation="gelu").ravel()
    wanted = [each * math.erfc(-each / 2**0.5) / 2 for each in x.tolist()]
    assert (np.abs(y - wanted) <= 2e-7 * np.abs(x)).all()


@pytest.mark.parametrize("groups", [1, 8])
def test_the_largest_stride(groups):
    x, w = random(1, 8, 9), random(8, 8 // groups, 3)
    assert_close(cs.conv(x, w, stride=2**30, groups=groups), cs.conv(x, w, groups=groups)[..., :1])

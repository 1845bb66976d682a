"""`torch.compile(backend="convsmith")` beside eager PyTorch."""

import copy
import random

import pytest
from drawn import seeds

import convsmith as cs
from convsmith.core.storage import cache_folder

torch = pytest.importorskip("torch")
nn, F, models = torch.nn, torch.nn.functional, pytest.importorskip("torch_models")


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The networks that ran."""
    torch.compiler.reset()
    torch.manual_seed(0)
    ran, call = [], cs.Network.__call__
    monkeypatch.setattr(
        cs.Network, "__call__", lambda self, *given: (call(self, *given), ran.append(self))[0]
    )
    with torch.no_grad():
        yield ran


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


STEPS = [
    *(F.relu, F.relu6, F.silu, F.gelu, F.hardswish, F.hardsigmoid, F.mish, F.elu, torch.tanh, torch.sigmoid),
    lambda x: F.gelu(x, approximate="tanh") - F.leaky_relu(x, 0.3).clamp(max=1),
    lambda x: (1 - x).abs().add(0.5).rsqrt() ** 2 / 3 + torch.maximum(x, -x.exp().clamp(min=2)),
    lambda x: torch.add(x, x.flip(2), alpha=2),
    lambda x: x.relu_().mul_(2),
    lambda x: x * x.mean((2, 3), keepdim=True).sigmoid() + x.amax(1, keepdim=True) + x.sum(-1)[..., None],
    lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    lambda x: F.avg_pool2d(x, (2, 3), 1, 1, count_include_pad=False),
    lambda x: F.avg_pool2d(x, 2, ceil_mode=True),
    lambda x: x + F.adaptive_avg_pool2d(x, (1, None)),
    lambda x: F.interpolate(x, scale_factor=2),
    lambda x: F.interpolate(x, size=(7, 9)),
    lambda x: F.interpolate(x, size=(7, 9), mode="bilinear"),
    lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True),
    lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"),
    lambda x: F.pad(F.pad(x, (1, 0, 2, 1), value=3), (1, 1, 0, 1), "reflect"),
    lambda x: F.pad(x, (2, 1, 0, 1), "replicate")[..., 1::2],
    lambda x: torch.cat(x.chunk(3, 1)[::-1], 1),
    lambda x: torch.cat([x.split([1, 3], 1)[1], x[:, 0].unsqueeze(1)], 1),
    lambda x: F.pixel_shuffle(x, 2).expand(-1, 4, -1, -1) * 1,
    lambda x: F.layer_norm(x.permute(0, 2, 3, 1), [4]).transpose(1, 3).softmax(2),
    lambda x: F.group_norm(x, 2) + F.instance_norm(x),
    lambda x: x.flatten(2).cumsum(-1).view(x.shape) / 9,
    lambda x: (x > 0) * x,
    lambda x: torch.where(x > 0.2, x.sin(), x.sort(2).values),
    lambda x: F.scaled_dot_product_attention(x, x.tanh(), x, is_causal=True),
    lambda x: (x @ x.mT / 3).softmax(-1) @ x,
    lambda x: x / (1 + x.norm(2, (2, 3), True)) + x.norm(1, 1, True) / 9 + x.norm(3, -1, True),
]


class Drawn(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.block, self.head = steps, models.Nested(), nn.Linear(4, 3)
        self.up, self.prelu = (
            nn.utils.parametrizations.weight_norm(nn.ConvTranspose2d(4, 4, 2, 2)),
            nn.PReLU(4),
        )

    def forward(self, x):
        x = self.block(x) - 0.5
        for step in self.steps:
            x = step(x)
        y = self.prelu(self.up(x))
        return y, y.flatten(2), self.head(y.mean((2, 3)))


def drawn(seed):
    order = random.Random(seed // 8).sample(STEPS, len(STEPS))
    return Drawn(order[seed % 8 :: 8]).eval()


@pytest.mark.parametrize("seed", seeds(1, 3))
def test_drawn_models(seed, calls):
    model, x = drawn(seed), torch.randn(1 + seed % 2, 4, 9, 8)
    x = x.contiguous(memory_format=torch.channels_last) if seed % 3 else x
    found = torch.compile(model, backend="convsmith", fullgraph=True)(x)
    assert_same(found, model(x))
    assert calls and found[0].data_ptr() == found[1].data_ptr()


@pytest.mark.parametrize(
    ("step", "networks"),
    [
        (lambda x: x * F.adaptive_avg_pool2d(x, 1), 1),
        (lambda x: x.as_strided(x.shape, (144, 1, 4, 24)), 2),
        (lambda x: x[..., :3].as_strided((1, 4, 6, 3), x.stride(), 4), 2),
    ],
)
def test_only_strides_that_move_elements_cut_a_network(step, networks, calls):
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1))
    model[1].register_forward_pre_hook(lambda _, given: step(*given))
    x = torch.randn(1, 4, 6, 6).contiguous(memory_format=torch.channels_last)
    assert_same(torch.compile(model, backend="convsmith", fullgraph=True)(x), model(x))
    assert len(calls) == networks


def test_weights_that_change_and_modules_that_share_a_graph(calls):
    first, second, x = models.Nested().eval(), models.Nested().eval(), torch.randn(1, 4, 6, 6)
    compiled = {model: torch.compile(model, backend="convsmith") for model in (first, second)}
    for model in (first, second, first, second):
        assert_same(compiled[model](x), model(x))
    assert len(calls) == 4 and len(set(calls)) == 2 and len(calls[0]._plan.steps) == 1
    for tensor in (
        first.norm.running_var,
        first.conv.weight,
        first.conv.bias,
    ):  # from the second on, layer by layer
        tensor.data.mul_(2)
        assert_same(compiled[first](x), first(x))
    assert len(calls) == 5
    twin = copy.deepcopy(first.train())
    assert_same(compiled[first](x), twin(x))
    assert_same(first.state_dict(), twin.state_dict())


SIZED_STEPS = [
    lambda x: x[:, :, -5:, 1:-1],
    lambda x: F.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 3)),
    lambda x: x - x.mean(0, keepdim=True),
    lambda x: x[:2] / x.shape[0],
    lambda x: x.softmax(0).squeeze(0),
    lambda x: x.roll(1, 0) + x,
    lambda x: F.interpolate(x, scale_factor=1.25, mode="bilinear"),
    lambda x: F.scaled_dot_product_attention(*[x.flatten(2).mT[:, None]] * 3).mT.reshape(x.shape),
]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(len(SIZED_STEPS) // 2))
def test_drawn_models_at_several_sizes_and_batches(seed, calls):
    conv, (first, second) = nn.Conv2d(4, 4, 1), SIZED_STEPS[seed :: len(SIZED_STEPS) // 2]

    def model(x):
        return second(first(conv(x)))

    compiled = torch.compile(model, backend="convsmith", dynamic=True)
    for shape in [(3, 4, 9, 12), (5, 4, 7, 7), (2, 4, 3, 10), (1, 4, 9, 12)]:
        x = torch.randn(shape)
        assert_same(compiled(x), model(x))
    assert len(calls) >= 3


def test_an_operator_that_we_lack_is_an_external_step(calls):
    first, second, x = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), torch.randn(1, 4, 6, 6)

    def model(x):
        return second(first(x).sort(1).values.atan2(x))

    assert_same(torch.compile(model, backend="convsmith")(x), model(x))
    assert [step.algorithm for step in calls[0]._plan.steps].count("torch") == len(calls) == 1


def test_options(calls):
    layer, x = nn.Conv2d(64, 64, 3), torch.randn(1, 64, 30, 30)
    options = {"fast_math": False, "records": False}
    assert_same(torch.compile(layer, backend="convsmith", options=options)(x), layer(x))
    assert "winograd" not in calls[0].summary()
    torch.compiler.reset()
    assert_same(torch.compile(layer, backend="convsmith", mode="max-autotune")(x), layer(x))
    torch.compiler.reset()
    with pytest.raises(Exception, match="options has 'fast_maths'"):
        torch.compile(layer, backend="convsmith", options={"fast_maths": False})(x)


NOT_FINITE = [
    *(F.relu, F.relu6, F.silu, F.hardswish, F.elu, F.softplus, torch.tanh, torch.sigmoid, torch.log),
    lambda x: x * 0,
    lambda x: x - x,
    lambda x: F.max_pool2d(x, 2),
    lambda x: x.amax(3),
    lambda x: torch.maximum(x, x.sin()) + torch.minimum(x.exp(), x),
    lambda x: x.softmax(2),
    lambda x: F.interpolate(x, scale_factor=2),
]


@pytest.mark.long
def test_nans_and_infinities_go_where_pytorchs_do(calls):
    w, x = torch.ones(4, 1, 1, 1), torch.randn(1, 4, 8, 8)
    x[0, 0, 1, 1], x[0, 1, 4, 2], x[0, 2, 6, 7] = torch.nan, torch.inf, -torch.inf

    def model(x):
        y = F.conv2d(x, w, groups=4)
        return [step(y) for step in NOT_FINITE]

    torch.testing.assert_close(torch.compile(model, backend="convsmith")(x), model(x), equal_nan=True)
    assert calls


@pytest.mark.long
def test_dynamic_sizes_build_once(calls):
    model = Drawn([F.silu, lambda x: F.interpolate(F.max_pool2d(x, 2), scale_factor=2)]).eval()
    compiled, counts = torch.compile(model, backend="convsmith", dynamic=True), set()
    for shape in [(2, 4, 9, 12), (3, 4, 30, 7), (2, 4, 5, 5)]:
        x = torch.randn(shape)
        assert_same(compiled(x), model(x))
        counts.add(len(list(cache_folder().glob("kernels/*"))))
    assert len(counts) == 1 and len(calls) == 3 and len(set(calls)) == 1


@pytest.mark.long
def test_weights_that_are_arguments(calls):
    def function(x, w):
        y = F.conv1d(x, w, stride=2)
        return F.conv_transpose1d(y, w, stride=2, output_padding=1), F.conv1d(x.double(), w.double())

    compiled, w = torch.compile(function, backend="convsmith"), torch.randn(5, 3, 3)
    for size in (8, 11, 30):
        x = torch.randn(2, 3, size)
        assert_same(compiled(x, w), function(x, w))
        w = w + 1
    assert len(calls) == 3


@pytest.mark.long
@pytest.mark.parametrize("dynamic", [False, True])
def test_training(tool, dynamic):
    tool("g++")
    model = nn.Sequential(
        models.Nested(), nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.Conv2d(6, 2, 2, 2)
    )
    pair = model, torch.compile(copy.deepcopy(model), backend="convsmith", dynamic=dynamic)
    for size in (7, 7 + 3 * dynamic):
        x = torch.randn(3, 4, size, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
        gradients = []
        for each in pair:
            with torch.enable_grad(), torch.profiler.profile() as profile:
                gradients.append(torch.autograd.grad(each(x).sin().mean(), [x, *each.parameters()]))
        assert_same(*gradients)
    names = {event.name for event in profile.events()}
    assert "convsmith::weight_gradient" in names and "aten::convolution_backward" not in names

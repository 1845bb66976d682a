"""Converted models against the same models in plain PyTorch."""

import copy
import importlib
import pickle

import pytest
from helpers import assert_close

import convsmith as cs
from convsmith.runtime.kernel import Kernel


@pytest.fixture
def nn(torch):
    torch.manual_seed(0)
    return importlib.import_module("torch.nn")


@pytest.fixture
def network(nn, torch):
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(8, 4, 3, stride=2, groups=2),
        nn.BatchNorm2d(4),
        nn.SiLU(),
    )
    for norm in (model[1], model[4]):
        for tensor in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
            nn.init.uniform_(tensor, 0.5, 2)
    return model


@pytest.fixture
def packings(monkeypatch):
    made, bind = [], Kernel.bind
    monkeypatch.setattr(Kernel, "bind", lambda *args: made.append(1) or bind(*args))
    return made


def gradients(model, x, **options):
    x = x.clone().requires_grad_()
    model.zero_grad()
    y = model(x, **options)
    y.sin().sum().backward()
    return [y.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def assert_all_close(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert_close(a, b)


@pytest.mark.parametrize(
    ("kind", "options", "shape", "call"),
    [
        ("Conv1d", {"kernel_size": 4, "padding": "same", "dilation": 3}, (4, 11), {}),
        (
            "Conv2d",
            {"kernel_size": (3, 2), "padding": (2, 1), "stride": 2, "padding_mode": "reflect"},
            (2, 4, 7, 8),
            {},
        ),
        ("Conv3d", {"kernel_size": 2, "groups": 2}, (1, 4, 3, 4, 5), {}),
        (
            "ConvTranspose1d",
            {"kernel_size": 3, "stride": 1, "dilation": 2, "output_padding": 1},
            (2, 4, 5),
            {},
        ),
        (
            "ConvTranspose2d",
            {"kernel_size": 3, "stride": 2, "padding": 1},
            (2, 4, 5, 5),
            {"output_size": (10, 9)},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_layer_and_its_gradients(torch, nn, kind, options, shape, call, packings):
    layer, x = getattr(nn, kind)(4, 6, **options), torch.randn(shape)
    assert_all_close(
        gradients(cs.torch.convert(copy.deepcopy(layer)), x, **call), gradients(layer, x, **call)
    )
    assert len(packings) == 2


@pytest.mark.parametrize("memory_format", ["contiguous_format", "channels_last"])
def test_training_with_a_changing_batch(torch, network, memory_format):
    memory_format = getattr(torch, memory_format)
    models = [network.to(memory_format=memory_format), cs.torch.convert(copy.deepcopy(network), fold=True)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in models]
    for batch in (2, 3, 2):
        x = torch.randn(batch, 4, 6, 6).contiguous(memory_format=memory_format)
        expected, got = (gradients(model, x) for model in models)
        assert_all_close(got[:3], expected[:3])
        assert got[0].stride() == expected[0].stride()
        for optimizer in optimizers:
            optimizer.step()


def test_second_derivatives(torch, nn):
    layer, x = nn.Conv1d(2, 3, 3, stride=2), torch.randn(2, 2, 9, requires_grad=True)

    def of(model):
        first = torch.autograd.grad(model(x).sin().sum(), [x, model.weight], create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), [x, model.weight])

    assert_all_close(of(cs.torch.convert(copy.deepcopy(layer))), of(layer))


def test_eval_packs_once_and_again_after_a_change(torch, network, packings):
    ours, x = cs.torch.convert(copy.deepcopy(network.eval()), fold=True), torch.randn(2, 4, 6, 6)
    assert "2 BatchNorms and 2 activations" in cs.torch.summary(ours)

    def packed_by(change, batch=2):
        with torch.no_grad():
            for model in (network, ours):
                change(model)
            packings.clear()
            assert_close(ours(x[:batch]), network(x[:batch]))
        return len(packings)

    assert packed_by(lambda model: None) == 2
    assert packed_by(lambda model: None) == packed_by(lambda model: None, batch=1) == 0
    assert packed_by(lambda model: model[0].weight.mul_(2)) == 1
    assert packed_by(lambda model: model[4].running_var.add_(1)) == 1
    assert packed_by(lambda model: (model[0].weight.data.add_(1), cs.torch.refresh(model))) == 2
    assert packed_by(lambda model: (model.train()(x), model.eval())) == 2
    assert_all_close(gradients(ours, x)[:3], gradients(network, x)[:3])


def test_state_dict_copies_and_other_types(torch, network):
    ours, x = cs.torch.convert(copy.deepcopy(network.eval()), fold=True), torch.randn(1, 4, 6, 6)
    assert list(ours.state_dict()) == list(network.state_dict())
    with torch.inference_mode():
        ours(x)
    with torch.no_grad():
        copies = [copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), ours]
        network[1].bias.add_(1)
        for model in copies:
            model.load_state_dict(network.state_dict())
            assert_close(model(x), network(x))
        assert_close(ours.double()(x.double()), network(x))


def test_only_what_a_convolution_alone_feeds_is_folded(torch, nn):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.relu = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.ReLU()
            self.norm_a, self.norm_b = nn.BatchNorm2d(4), nn.BatchNorm2d(4, eps=1)

        def forward(self, x):
            tapped = self.a(x)
            return self.relu(self.relu(self.norm_b(self.b(self.norm_a(tapped)))) + tapped)

    block, x = Block().eval(), torch.randn(1, 4, 3, 3)
    ours = cs.torch.convert(copy.deepcopy(block), fold=True)
    assert "1 BatchNorms and 0 activations" in cs.torch.summary(ours)
    with torch.no_grad():
        assert_close(ours(x), block(x))


def test_layers_that_stay_are_listed(torch, nn):
    class Standardized(nn.Conv2d):
        pass

    model = cs.torch.convert(
        nn.Sequential(Standardized(2, 2, 1), nn.Conv2d(2, 2, 1).bfloat16(), nn.Conv1d(2, 2, 1))
    )
    head, first, second = cs.torch.summary(model).splitlines()
    assert (head[:6], "Standardized" in first, "bfloat16" in second) == ("1 of 3", True, True)
    assert [type(layer) for layer in model[:2]] == [Standardized, nn.Conv2d]


@pytest.mark.long
def test_torch_compile(torch, network, packings, tool):
    tool("g++")
    ours, x = cs.torch.convert(copy.deepcopy(network), fold=True), torch.randn(2, 4, 6, 6)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    for batch in (x, torch.cat([x, x[:1]])):
        assert_all_close(gradients(compiled, batch)[:3], gradients(network, batch)[:3])
    compiled = torch.compile(ours.eval(), fullgraph=True)
    with torch.no_grad():
        assert_close(compiled(x), network.eval()(x))
        packings.clear()
        compiled(x)
    assert not packings


def test_problems_are_those_that_the_model_runs(torch, nn, network, monkeypatch):
    x = torch.randn(3, 4, 5, 5).contiguous(memory_format=torch.channels_last)
    before = copy.deepcopy(network.state_dict())
    found = cs.torch.problems(network, x, training=True)
    assert network.training and all(
        torch.equal(before[key], value) for key, value in network.state_dict().items()
    )
    asked, kernels = [], importlib.import_module("convsmith.torch._kernels")
    honest = kernels.make_request
    monkeypatch.setattr(
        kernels, "make_request", lambda problem, *a, **k: asked.append(problem) or honest(problem, *a, **k)
    )
    cs.torch.refresh(network)
    gradients(cs.torch.convert(network), x)
    assert set(asked) == set(found) and len(found) == 6
    twice = nn.Sequential(*[nn.Conv2d(4, 4, 1)] * 2)
    assert list(cs.torch.problems(twice, (x,)).counts.values()) == [2]

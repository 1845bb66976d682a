"""Converted models against the same models in plain PyTorch."""

import copy
import importlib
import io
import pickle

import numpy as np
import onnx
import pytest
from helpers import ROOT, assert_close
from onnx_models import expected

import convsmith as cs
from convsmith.compiler import building
from convsmith.core.storage import cache_folder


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
    kernels = importlib.import_module("convsmith.torch._kernels")
    made, pack = [], kernels._pack
    monkeypatch.setattr(kernels, "_pack", lambda *args: made.append(1) or pack(*args))
    return made


def gradients(model, x, **options):
    x = x.clone().requires_grad_()
    model.zero_grad()
    y = model(x, **options)
    y.sin().sum().backward()
    return [y.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def assert_all_close(got, wanted):
    for a, b in zip(got, wanted, strict=True):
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
@pytest.mark.long
def test_training_with_a_changing_batch(torch, network, memory_format):
    memory_format = getattr(torch, memory_format)
    models = [network.to(memory_format=memory_format), cs.torch.convert(copy.deepcopy(network), fold=True)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in models]
    for batch in (2, 3, 2):
        x = torch.randn(batch, 4, 6, 6).contiguous(memory_format=memory_format)
        wanted, got = (gradients(model, x) for model in models)
        assert_all_close(got[:3], wanted[:3])
        assert got[0].stride() == wanted[0].stride()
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
    assert packed_by(lambda model: model[0].weight.data.add_(1)) == 1
    assert packed_by(lambda model: model[3].weight.detach().numpy().put(-1, 7)) == 1
    assert packed_by(lambda model: model[0].weight.data.copy_(model[0].weight.flip(0))) == 1
    assert packed_by(cs.torch.refresh) == 2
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


def test_layers_that_stay_are_listed(torch, nn):
    model = cs.torch.convert(
        nn.Sequential(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1).double(), nn.LazyConv1d(2, 1))
    )
    head, first, second = cs.torch.summary(model).splitlines()
    assert head == "1 of 3 convolutions run on convsmith; 1 of them have not run yet"
    assert ("float64" in first, "lazy" in second, type(model[1])) == (True, True, nn.Conv2d)
    model[0].double()(torch.ones(1, 2, 3, 3).double())
    assert cs.torch.summary(model[0]).splitlines()[1].startswith("the model: an operand is torch.float64")


@pytest.mark.long
def test_subclasses_and_parametrizations(torch, nn):
    from torch.nn.utils import parametrizations, parametrize
    from torch_models import Standardized

    layers = Standardized(4, 4, 3), parametrizations.weight_norm(nn.Conv2d(4, 4, 3))
    plain = nn.Sequential(*layers, parametrizations.spectral_norm(nn.Conv2d(4, 4, 3)), nn.ReLU())
    ours, x = cs.torch.convert(copy.deepcopy(plain), fold=True), torch.randn(1, 4, 9, 9)
    assert_all_close(gradients(ours, x), gradients(plain, x))
    assert cs.torch.summary(ours).startswith("3 of 3 convolutions run on convsmith\n")
    assert cs.torch.summary(plain).startswith("0 of 3") and isinstance(ours[0], Standardized)
    parametrize.remove_parametrizations(ours[1], "weight")
    with torch.no_grad():
        assert_close(copy.deepcopy(ours).eval()(x), plain.eval()(x))
        assert_close(pickle.loads(pickle.dumps(ours[0]))(x), plain[0](x))
        assert_close(cs.torch.revert(ours).eval()(x), plain(x))
    assert [type(layer) for layer in ours[:2]] == [Standardized, nn.Conv2d]
    assert b"convsmith" not in pickle.dumps(ours[0]) and cs.torch.summary(ours).startswith("0 of 3")


@pytest.mark.parametrize(
    "changes",
    [
        {"padding": 2, "dilation": [2]},
        {"stride": (np.int64(2), 1), "padding": "valid"},
        {"padding": -1},
        {"padding": "same", "stride": 2},
        {"groups": 2},
        {"dilation": (9, 9)},
    ],
    ids=str,
)
def test_attributes_set_later_mean_what_they_do_to_pytorch(torch, nn, changes):
    plain, x, results = nn.Conv2d(4, 6, 3), torch.randn(1, 4, 6, 6), []
    for layer in (cs.torch.convert(copy.deepcopy(plain)), plain):
        vars(layer).update(changes)
        try:
            results.append(layer(input=x).detach())
        except RuntimeError as error:
            results.append(str(error))
    assert results[0] == results[1] if isinstance(results[1], str) else torch.allclose(*results, atol=1e-5)


def test_transforms_go_back_to_pytorch(torch, nn):
    plain, x = nn.Conv1d(2, 3, 3), torch.randn(2, 2, 9)
    dual = torch.autograd.forward_ad

    def of(layer):
        with dual.dual_level():
            tangent = dual.unpack_dual(layer(dual.make_dual(x, x.cos()))).tangent
        jacobian = torch.autograd.functional.jacobian(layer, x, vectorize=True)
        found = torch.func.jvp(layer, (x,), (x.sin(),))[1], torch.vmap(layer)(x), torch.func.jacrev(layer)(x)
        return [each.detach() for each in (tangent, jacobian, *found)]

    assert_all_close(of(cs.torch.convert(copy.deepcopy(plain))), of(plain))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["trace", "script", "fx", "export", "legacy onnx"])
def test_recorded_models_are_plain(torch, network, how):
    ours, x = cs.torch.convert(copy.deepcopy(network.eval()), fold=True), torch.randn(1, 4, 6, 6)
    with torch.no_grad():
        if how == "legacy onnx":
            torch.onnx.export(ours, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
            found = expected(onnx.load_from_string(file.getvalue()), {"x": x.numpy()})[0]
        else:
            record = {
                "trace": lambda: torch.jit.trace(ours, x),
                "script": lambda: torch.jit.script(ours),
                "fx": lambda: torch.fx.symbolic_trace(ours),
                "export": lambda: torch.export.export(ours, (x,)).module(),
            }
            recorded = record[how]()
            assert "convsmith::" not in str(recorded.graph) and "ops.convsmith" not in str(recorded.graph)
            found = recorded(x)
        assert_close(found, network(x))


def test_a_model_that_the_first_release_pickled(torch):
    stored = torch.load(ROOT / "tests/stored/converted-1.pt", weights_only=False)
    for model in (stored["model"], pickle.loads(pickle.dumps(stored["model"]))):
        with torch.no_grad():
            assert_close(model(stored["x"]), stored["y"])
        assert cs.torch.summary(model).endswith("with 1 BatchNorms and 2 activations folded in")


@pytest.mark.long
def test_new_sizes_build_nothing_after_the_second(torch, nn):
    plain = nn.Sequential(nn.Conv1d(3, 5, 3, 2), nn.ConvTranspose1d(5, 2, 4, 2))
    ours, counts = cs.torch.convert(copy.deepcopy(plain)), []
    for size in (20, 31, 3, 200):
        x = torch.randn(1, 3, size)
        assert_all_close(gradients(ours, x), gradients(plain, x))
        counts.append(len(list(cache_folder().glob("kernels/*"))))
    assert counts[0] < counts[1] == counts[3]


@pytest.mark.long
def test_first_builds_go_to_workers(torch, nn, monkeypatch):
    plain = nn.Sequential(*(nn.Conv1d(n, n + 1, 3, 1 + (n == 5)) for n in range(1, 19)))
    batches, build_all = [], building.build_all
    monkeypatch.setattr("convsmith.torch._ahead.usable_cpus", lambda: 3)
    monkeypatch.setattr(building, "warm_up", lambda: True)
    monkeypatch.setattr(building, "build_all", lambda each: build_all(batches.append(each) or each))
    with torch.no_grad():
        x = torch.randn(1, 1, 99)
        assert_close(cs.torch.convert(copy.deepcopy(plain))(x), plain(x))
    assert [len(each) for each in batches if len(each) > 1] == [3] * 6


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

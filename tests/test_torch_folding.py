"""Folded models beside plain twins, whatever their `forward` does and whatever is done to them later."""

import copy
import pickle
import random

import pytest
from drawn import seeds
from helpers import assert_close

import convsmith as cs

torch = pytest.importorskip("torch")
nn, models = torch.nn, pytest.importorskip("torch_models")


@pytest.mark.parametrize("kind", models.BLOCKS)
def test_only_what_alone_sees_a_result_is_folded(kind):
    plain, x = kind().eval(), torch.randn(1, 4, 5, 5)
    ours = cs.torch.convert(copy.deepcopy(plain), fold=True)
    with torch.no_grad():
        for _ in range(2):
            assert_close(ours(x), plain(x))
        head, *notes = cs.torch.summary(ours).splitlines()
        assert ("1 BatchNorms" in head) + ("1 activations" in head) == kind.folded
        assert kind.folded or "doesn't go straight" in notes[0]
        assert_close(torch.as_tensor(ours.last).float(), torch.as_tensor(plain.last).float())
        assert_close(ours.conv(x), plain.conv(x))
        assert_close(ours.norm(x), plain.norm(x))


def test_source_that_is_missing_or_stale_is_not_trusted(tmp_path):
    (file := tmp_path / "m.py").write_text("def forward(self, x):\n    return self.act(self.conv(x))\n")
    exec(
        compile("def forward(self, x):\n    return torch.ne(self.conv(x), 0) * 1.0\n", file, "exec"),
        made := dict(globals()),
    )
    model = cs.torch.convert(
        type("Edited", (models.Block,), {"forward": made["forward"]})().eval(), fold=True
    )
    with torch.no_grad():
        assert model(torch.randn(1, 4, 5, 5)).all()
    assert "can't be read" in cs.torch.summary(model)


def stepped(model, x, seen):
    with torch.enable_grad():
        model.zero_grad()
        model(x).square().mean().backward()
    model[1].last = 0
    torch.optim.SGD(model.parameters(), lr=1e-3, fused=True).step()


def assigned(model, x, seen):
    model.load_state_dict(
        {key: value + 0.01 * value for key, value in model.state_dict().items()}, assign=True
    )


def hooked(place):
    def add(model, x, seen):
        model.get_submodule(place).register_forward_hook(
            lambda _, given, y: seen.extend([given[0] + 0, y + 0])
        )

    return add


def unhooked(model, x, seen):
    for module in model.modules():
        module._forward_hooks.clear()


def setting(place, **values):
    return lambda model, x, seen: [
        setattr(model.get_submodule(place), *pair) for pair in copy.deepcopy(values).items()
    ]


EDITS = [
    stepped,
    stepped,
    assigned,
    unhooked,
    *map(hooked, ["0.conv", "0.norm", "0.act", "3"]),
    lambda model, x, seen: model.train(),
    *[lambda model, x, seen: model.eval()] * 3,
    lambda model, x, seen: model[3].train(),
    lambda model, x, seen: model[0].conv.weight.data.mul_(-0.9),
    lambda model, x, seen: model[3].running_var.numpy().put(0, 3),
    lambda model, x, seen: model.to(memory_format=torch.channels_last),
    lambda model, x, seen: model.double().float(),
    lambda model, x, seen: seen.append(model[2:4](x)),
    setting("0.conv", padding=(2, 2), dilation=(2, 2)),
    setting("0.conv", bias=None),
    setting("0", act=nn.SiLU()),
    setting("0", absent=nn.Tanh()),
    setting("0", absent=None),
    setting("3", eps=0.5),
    setting("4", negative_slope=0.3),
    setting("4", forward=torch.sin),
]


@pytest.mark.parametrize("seed", seeds(2, 5))
@torch.no_grad()
def test_drawn_edits(seed):
    rng, pair, seen = random.Random(seed), [models.stack().eval(), models.stack().eval()], ([], [])
    cs.torch.convert(pair[1], fold=True)
    for step in range(25):
        edit, x = rng.choice(EDITS), torch.randn(2, 4, 5, 5)
        for model, own in zip(pair, seen, strict=True):
            own.clear()
            edit(model, x, own)
            own.append(model(x))
        for wanted, found in zip(*seen, strict=True):
            assert (wanted - found).abs().max() <= 1e-3 * wanted.abs().max(), f"step {step}"
        if rng.random() < 0.2:
            has_hooks = any(module._forward_hooks for module in pair[1].modules())
            pair[1] = copy.deepcopy(pair[1]) if has_hooks else pickle.loads(pickle.dumps(pair[1]))
        if rng.random() < 0.1:
            cs.torch.convert(cs.torch.revert(pair[1]), fold=True)


def test_nothing_is_folded_into_a_parametrization():
    class Blur(nn.Module):
        def forward(self, w):
            return nn.functional.conv2d(w.flatten(0, 1)[:, None], torch.ones(1, 1, 3, 3), padding=1).view_as(
                w
            )

    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).eval(), torch.randn(1, 3, 5, 5)
    nn.utils.parametrize.register_parametrization(model[0], "weight", Blur())
    with torch.no_grad():
        wanted = model(x)
        torch.testing.assert_close(cs.torch.convert(model, fold=True)(x), wanted, rtol=1e-4, atol=1e-4)

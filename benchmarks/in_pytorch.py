"""The backend, `convert`, and Inductor with freezing, each beside eager PyTorch in channels-last."""

import copy
import functools
import statistics
from collections.abc import Callable

import networks
import torch
from tables import note, print_table, times
from torch import Tensor, nn

import convsmith.torch
from convsmith.tuning.timing import burst, in_turns, wall_clock

ROUNDS, BURST_SECONDS, TRAINING_BATCH = 9, 0.05, 4
MODELS = {
    "inference": ("MobileNetV2", "EfficientNet-B0", "RegNetY-400MF", "U-Net"),
    "training": ("MobileNetV2", "U-Net"),
}
BOUNDS = {"inference": 1e-3, "training": 2e-2}  # on the distance from eager's result, as a share of its norm
WAYS: dict[str, Callable[[nn.Module], nn.Module]] = {
    "the backend": functools.partial(torch.compile, backend="convsmith"),
    "`convert`": functools.partial(convsmith.torch.convert, fold=True),
    "Inductor, with freezing": functools.partial(torch.compile, options={"freezing": True}),
}


def step(model: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    with torch.set_grad_enabled(model.training):
        y = model(x)
    return torch.autograd.grad(y.square().mean(), list(model.parameters())) if model.training else (y,)


def leads(name: str, task: str) -> list[float]:
    """One for each of the ways."""
    torch.compiler.reset()
    eager = networks.module(name).train(task == "training").to(memory_format=torch.channels_last)
    for each in eager.modules():
        if isinstance(each, nn.Dropout):
            each.eval()
    x = torch.randn(TRAINING_BATCH if eager.training else 1, *networks.NETWORKS[name].shape[1:])
    x = x.contiguous(memory_format=torch.channels_last)
    models = [eager, *(way(copy.deepcopy(eager)) for way in WAYS.values())]
    steps = [functools.partial(step, model, x) for model in models]
    expected, *results = (torch.cat([each.flatten() for each in run()]) for run in steps)
    for way, result in zip(WAYS, results, strict=True):
        if not (result - expected).norm() <= BOUNDS[task] * expected.norm():
            raise SystemExit(f"{way} differs from eager PyTorch in {task} of {name}")
    base, *others = in_turns(
        [functools.partial(burst, wall_clock(run), BURST_SECONDS) for run in steps], ROUNDS
    )
    note(*(times(base / each) for each in others), task, name)
    return [base / each for each in others]


def row(task: str) -> list[str]:
    columns = zip(*(leads(name, task) for name in MODELS[task]), strict=True)
    cells = (f"{times(statistics.geometric_mean(each))} ({times(min(each))})" for each in columns)
    return [f"{task}: {', '.join(MODELS[task])}", *cells]


if __name__ == "__main__":
    print_table(["", *WAYS], map(row, MODELS))

"""The problems that a model would run, found by running it once."""

import functools
import warnings
from typing import Any

import torch
from torch import nn

from convsmith.core.errors import UnsupportedError
from convsmith.core.problem import Problem
from convsmith.sources.workload import Workload

from ._convert import convolutions, refusal
from ._kernels import problem_of
from ._layers import plan_call


class Problems(list[Problem]):
    """Distinct problems, with how often each occurs; `tune` shares its seconds by that."""

    def __init__(self, counts: dict[Problem, int]) -> None:
        super().__init__(counts)
        self.counts = counts


def problems(model: nn.Module, example_input: Any, *, training: bool = False) -> Problems:
    """In the input's memory format, and with the activations that a converted model has folded in.

    `example_input` is a tensor, a tuple of arguments or a dict of keywords. `training` adds both gradients.
    """
    workload, modes = (
        Workload(),
        {module: module.training for module in model.modules()} if convolutions(model) else {},
    )

    def note(name: str, layer: Any, args: tuple[Any, ...], named: dict[str, Any]) -> None:
        x, *output_size = *args, *named.values()
        try:
            if reason := refusal(layer):
                raise UnsupportedError(reason)
            call = plan_call(layer, x if x.dim() == layer.weight.dim() else x[None], *output_size)
            fold = None if training else getattr(layer, "_fold", None)
            direction, image = (
                ("backward_data", call.out_shape) if layer.transposed else ("forward", call.x_shape)
            )
            problem = problem_of(
                direction, image, layer.weight.shape, call.settings, fold and fold.activation
            )
            workload.add(problem._named(name or None), 1)
        except UnsupportedError as error:
            workload.skipped.append(f"{name}: {error}")

    hooks = [
        layer.register_forward_pre_hook(functools.partial(note, name), with_kwargs=True)
        for name, layer in convolutions(model).items()
    ]
    try:
        for module in modes:  # so that no running statistic changes
            module.training = False
        with torch.no_grad():
            if isinstance(example_input, dict):
                model(**example_input)
            else:
                model(*example_input if isinstance(example_input, tuple) else [example_input])
    finally:
        for hook in hooks:
            hook.remove()
        for module, mode in modes.items():
            module.training = mode
    for reason in dict.fromkeys(workload.skipped):
        warnings.warn(f"skipped {reason}", stacklevel=2)
    if training:
        workload.add_gradients()
    return Problems(workload.counts)

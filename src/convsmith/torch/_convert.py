"""Converting a model, and telling what came of it."""

from typing import Any, TypeVar

import torch
from torch import nn

from convsmith.core.errors import ArgumentTypeError
from convsmith.core.text import printable

from . import _kernels
from ._folding import fold_all
from ._layers import CONVERTED, Converted

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, *, fold: bool = False) -> Model:
    """Put the model's Conv and ConvTranspose layers on convsmith's kernels, in place, and return it.

    With `fold`, a BatchNorm and an activation that follow a layer are done by its kernel, in eval mode and
    without gradients. Parameters and the `state_dict` stay as they are.
    """
    for layer in convolutions(model).values():
        if not isinstance(layer, Converted) and not refusal(layer):
            layer.__class__ = CONVERTED[type(layer)]
    if fold:
        fold_all(model)
    return model


def refresh(model: nn.Module) -> None:
    """Pack the weights, and look up the tuning records, again. Needed after a change through `.data`."""
    _kernels.forget([p for layer in convolutions(model).values() for p in layer.parameters()], kernels=True)


def summary(model: nn.Module) -> str:
    """Which layers run on convsmith, and why the others don't."""
    layers = convolutions(model)
    reasons = {
        name: refusal(layer) or (None if isinstance(layer, Converted) else "it was not converted")
        for name, layer in layers.items()
    }
    ours = [layers[name] for name, reason in reasons.items() if reason is None]
    norms = sum(layer._fold is not None and layer._fold.norm is not None for layer in ours)
    activations = sum(layer._fold is not None and layer._fold.activation is not None for layer in ours)
    head = f"{len(ours)} of {len(layers)} convolutions run on convsmith"
    head += f", with {norms} BatchNorms and {activations} activations folded in" * bool(norms + activations)
    return "\n".join(
        [head, *(printable(f"{name or 'the model'}: {why}") for name, why in reasons.items() if why)]
    )


def convolutions(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    return {name: each for name, each in model.named_modules() if isinstance(each, nn.modules.conv._ConvNd)}


def refusal(layer: Any) -> str | None:
    if type(layer) not in (*CONVERTED, *CONVERTED.values()):
        return f"it is a {type(layer).__name__}, which may compute something else"
    if layer.weight.dtype != torch.float32 or not layer.weight.is_cpu:
        return f"its weights are {layer.weight.dtype} on {layer.weight.device}; expected float32 on the CPU"
    return None if layer.weight.numel() else "it has no weights"

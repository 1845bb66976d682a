"""Telling what came of a conversion."""

from typing import Any

from torch import nn

from convsmith.core.text import printable

from ._convert import convolutions, expected_chains, refusal
from ._folding import NO_CHAIN, Chain
from ._layers import Converted, Outcome


def summary(model: nn.Module) -> str:
    """What each layer's last call ran on and had folded in, or why not; before a call, what is expected."""
    layers, chains = convolutions(model), expected_chains(model)
    outcomes = {name: _outcome(layer, chains.get(layer, NO_CHAIN)) for name, layer in layers.items()}
    ours = {name: each for name, each in outcomes.items() if not each.refusal}
    norms = sum(each.has_norm for each in ours.values())
    activations = sum(each.activation is not None for each in ours.values())
    idle = sum(layers[name]._outcome is None for name in ours)
    head = f"{len(ours)} of {len(layers)} convolutions run on convsmith"
    head += f", with {norms} BatchNorms and {activations} activations folded in" * bool(norms + activations)
    head += f"; {idle} of them have not run yet" * bool(idle)
    notes = {
        name: o.refusal or (o.not_folded and f"not folded: {o.not_folded}") for name, o in outcomes.items()
    }
    return "\n".join(
        [head, *(printable(f"{name or 'the model'}: {why}") for name, why in notes.items() if why)]
    )


def _outcome(layer: Any, expected: Chain) -> Outcome:
    if not isinstance(layer, Converted):
        return Outcome(refusal(layer) or "it was not converted")
    if layer._outcome:
        return Outcome(*layer._outcome)
    return Outcome(
        refusal(layer), bool(expected.epilogue.norm), expected.epilogue.activation, expected.obstacle
    )

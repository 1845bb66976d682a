"""Finds the BatchNorm and the activation that follow a convolution and nothing else."""

import collections
from collections.abc import Iterator
from typing import Any

from torch import fx, nn

from ._layers import ACTIVATIONS, FOLDED, NORMS, Converted, Fold


class _OneLevel(fx.Tracer):
    """Many models can't be traced whole, but the small modules that hold their convolutions can."""

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return True


def fold_all(model: nn.Module) -> None:
    holders = collections.Counter(child for parent in model.modules() for child in parent._modules.values())
    for parent in list(model.modules()):
        if any(isinstance(child, Converted) and child._fold is None for child in parent.children()):
            for conv, *followers in list(_chains(parent)):
                if conv._fold is None and all(holders[each] == 1 for each in (conv, *followers)):
                    _join(conv, followers)


def _chains(parent: nn.Module) -> Iterator[tuple[Any, ...]]:
    before, attributes, parent.training = parent.training, set(vars(parent)), False
    try:
        graph = _OneLevel().trace(parent)
    except Exception:  # its forward depends on the data, and may raise anything on a proxy
        return
    finally:
        parent.training = before
        for added in set(vars(parent)) - attributes:  # the tracer leaves constants there
            delattr(parent, added)
    modules = {node: parent.get_submodule(node.target) for node in graph.nodes if node.op == "call_module"}
    calls = collections.Counter(modules.values())

    def alone(node: fx.Node) -> Any:
        """Its module, if nothing else calls that, and no hook would see a difference."""
        module = modules.get(node)
        return (
            module
            if module is not None
            and calls[module] == 1
            and not (module._forward_hooks or module._forward_pre_hooks)
            else None
        )

    for node in modules:
        if isinstance(conv := alone(node), Converted):
            chain = [conv]
            for accepts in (_is_plain_norm, _is_activation):
                if len(node.users) == 1 and accepts(follower := alone(next(iter(node.users)))):
                    chain.append(follower)
                    node = next(iter(node.users))
            if len(chain) > 1:
                yield tuple(chain)


def _is_plain_norm(module: Any) -> bool:
    return type(module) in NORMS and module.running_mean is not None


def _is_activation(module: Any) -> bool:
    is_usual = (
        getattr(module, "negative_slope", 0.01) == 0.01 and getattr(module, "approximate", "none") == "none"
    )
    return type(module) in ACTIVATIONS and is_usual


def _join(conv: Any, followers: list[Any]) -> None:
    norm = followers[0] if type(followers[0]) in NORMS else None
    conv._fold = Fold(conv, norm, ACTIVATIONS.get(type(followers[-1])))
    for follower in followers:
        follower.__class__, follower._fold = FOLDED[type(follower)], conv._fold

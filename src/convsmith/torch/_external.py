"""Operators that eager PyTorch runs between a network's programs."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import fx

from convsmith.graph.control import Framework
from convsmith.graph.structure import Node, Tensor
from convsmith.graph.views import inverse

from ._tracing import is_plain, value_of


class Payload(NamedTuple):
    """An operator's node, with the memory order of each of its inputs and results."""

    node: fx.Node
    input_orders: Sequence[Sequence[int]]
    result_orders: Sequence[Sequence[int]]


def can_be_external(node: Any) -> bool:
    """Whether it only computes new tensors, from values alone and not from how they lie."""
    if node.target is operator.getitem:
        return can_be_external(node.args[0])
    if not isinstance(node.target, torch._ops.OpOverload) or node.is_impure() or node.target.is_view:
        return False
    results = value_of(node) if isinstance(value_of(node), tuple | list) else [value_of(node)]
    given = (value_of(each) for each in node.all_input_nodes)
    is_known = node.target.namespace in ("aten", "convsmith") and "strided" not in node.target.__name__
    return (
        is_known
        and all(map(is_plain, results))
        and all(is_plain(x) or isinstance(x, torch.SymInt) for x in given)
    )


class Eager(Framework):
    name: ClassVar[str] = "torch"

    def joined(
        self, nodes: Sequence[Node], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> Callable[..., list[Any]]:
        stored = {each: torch.tensor(each.value) for node in nodes for each in node.inputs if each.is_known}

        def run(arrays: Sequence[Any]) -> list[Any]:
            values = stored | dict(zip(inputs, map(torch.from_numpy, arrays), strict=True))
            for node in nodes:
                results = _call(node.operation.payload, [values[each] for each in node.inputs])  # type: ignore[attr-defined]
                values.update(zip(node.results, results, strict=True))
            return [values[each].resolve_neg().numpy() for each in outputs]

        return run


def _call(payload: Payload, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    node: Any = payload.node
    given = {
        each: tensor.permute(inverse(order)) if is_plain(value_of(each)) else tensor.item()
        for each, tensor, order in zip(node.all_input_nodes, tensors, payload.input_orders, strict=True)
    }
    arguments, named = fx.map_arg((node.args, node.kwargs), given.__getitem__)
    made = node.target(*arguments, **named)
    results = [made] if isinstance(made, torch.Tensor) else made
    return [each.permute(order) for each, order in zip(results, payload.result_orders, strict=True)]

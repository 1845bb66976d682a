"""Padding with zeros goes into the convolution behind it."""

from dataclasses import replace

from convsmith.core.sizes import is_bounded, is_dynamic
from convsmith.graph.convolution import Conv
from convsmith.graph.pad import Pad
from convsmith.graph.structure import Graph, Node, Tensor


def absorb_padding(graph: Graph) -> Graph:
    return graph.rewritten(_into_convolution)


def _into_convolution(node: Node, _: Node) -> Tensor | None:
    conv = node.operation
    if (
        not isinstance(conv, Conv)
        or conv.is_transposed
        or not isinstance(pad := node.inputs[0].operation, Pad)
    ):
        return None
    x, value = node.inputs[0].inputs
    if (
        pad.mode != "constant"
        or not value.is_known
        or value.value != conv.x_zero_point
        or any(map(any, pad.pairs[:2]))
    ):
        return None
    triples = zip((axis.unsettled() for axis in conv.axes), pad.pairs[2:], x.shape[2:], strict=True)
    axes = [axis._replace(size=size, before=axis.before + before) for axis, (before, _), size in triples]
    if any(is_dynamic(axis.before) and not is_bounded(axis.before) for axis in axes):
        return None
    problem = conv.problem._with(axes=[axis.settled() for axis in axes])
    return Node(replace(conv, problem=problem), [x, *node.inputs[1:]], node.origins).result

"""An activation that a model has spelled out becomes our own, which takes fewer instructions."""

from convsmith.graph.activations import BY_NAME, activation_of
from convsmith.graph.structure import Graph, Node, Tensor


def recognize_activations(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Tensor | None:
        name, x = activation_of(node.result) or ("", node.result)
        is_spelled_out = name in ("gelu", "silu", "hardswish") and node.inputs != (x,)
        return BY_NAME[name](x) if is_spelled_out else None

    return graph.rewritten(rule)

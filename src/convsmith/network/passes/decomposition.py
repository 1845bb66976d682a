"""Replaces each operation that has no kernel of its own by the simpler ones that it names."""

from convsmith.core.formula import Formula
from convsmith.graph.elementwise import Map, computed_sizes
from convsmith.graph.structure import Graph, Node, Tensor


def decompose(graph: Graph) -> Graph:
    graph = graph.rewritten(
        lambda node, _: None if node.result.value is not None else node.operation.decomposed(*node.inputs)
    )
    return graph.rewritten(_with_sizes_inside).rewritten(
        lambda node, _: node.operation.decomposed(*node.inputs)
    )


def _with_sizes_inside(node: Node, _: Node) -> Tensor | None:
    """A size that a map takes becomes a number of its formula, and so costs no step."""
    sizes = [x for x in node.inputs if x.value is not None and x.size == 1 and not x.is_known]
    others = [x for x in node.inputs if x not in sizes]
    if not (isinstance(node.operation, Map) and sizes and others):
        return None
    numbers = {x: computed_sizes(x.value.reshape(()), x.dtype).operation.formula for x in sizes}
    formula = node.operation.formula.given(
        [numbers.get(x) or Formula.input(others.index(x)) for x in node.inputs]
    )
    return Node(Map(formula), others).result

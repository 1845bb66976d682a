"""Joins chains of maps, and makes each the epilogue of the step before or the prologue of the one after."""

import heapq
from dataclasses import replace

import numpy as np

from convsmith.core.formula import COPY, Formula
from convsmith.graph.elementwise import Map
from convsmith.graph.fused import Fused, core_of
from convsmith.graph.structure import Graph, Node, Origins, Tensor

MOST_INPUTS, MOST_MAPS = 16, 40  # in one formula


def fuse(graph: Graph) -> Graph:
    return _into_prologues(_into_epilogues(_joined(graph)))


def _joined(graph: Graph) -> Graph:
    """Joins maps from the outputs back.

    A map takes in each one that only it and those it has taken in use.
    """
    places = {node: place for place, node in enumerate(graph.nodes)}
    members: dict[Node, list[Node]] = {}
    taken: set[Node] = set()
    stored = graph.exposed | _worth_storing(graph)
    for root in (
        node for node in reversed(graph.nodes) if isinstance(node.operation, Map) and node not in taken
    ):
        inside, inputs = {root}, set(root.inputs)
        waiting = sorted({-places[each.node] for each in inputs if each.node in places})
        while waiting and len(inside) < MOST_MAPS:
            node = graph.nodes[-heapq.heappop(waiting)]
            is_own = isinstance(node.operation, Map) and node.result not in stored
            is_own = (
                is_own
                and node.result.shape == root.result.shape
                and inside.issuperset(graph.users[node.result])
            )
            if is_own and node.inputs and len(inputs.union(node.inputs)) <= MOST_INPUTS + 1:
                for each in set(node.inputs) - inputs:
                    if each.node in places:
                        heapq.heappush(waiting, -places[each.node])
                inside.add(node)
                inputs = inputs.union(node.inputs) - {node.result}
        members[root] = sorted(inside, key=places.__getitem__)
        taken |= inside - {root}
    return _with_regions(graph, members)


def _worth_storing(graph: Graph) -> set[Tensor]:
    """Where maps join the results of several steps, only the last can apply them all as its epilogue.

    Each other step goes as far as its result's narrowest form, and stores that.
    """
    chains: dict[Tensor, tuple[int, list[Tensor]]] = {}  # a step's place, and the maps that follow from it
    stored = set()
    for place, node in enumerate(graph.nodes):
        if node.operation.takes_epilogue:
            chains[node.result] = place, [node.result]
        elif isinstance(node.operation, Map):
            whole = (x for x in node.inputs if x in chains and x.shape == node.result.shape)
            met = dict(chains[x] for x in whole if graph.is_private(x))
            if met:
                chains[node.result] = max(met), [*met.pop(max(met)), node.result]
            stored |= {min(each, key=lambda x: np.dtype(x.dtype).itemsize) for each in met.values()}
    return stored


def _with_regions(graph: Graph, members: dict[Node, list[Node]]) -> Graph:
    new = {each: each for each in graph.inputs}
    for node in graph.nodes:
        if not isinstance(node.operation, Map):
            new.update(zip(node.results, node.on([new[each] for each in node.inputs]).results, strict=True))
        elif region := members.get(node):
            outside = list(dict.fromkeys(i for each in region for i in each.inputs if i.node not in region))
            formulas = {each: Formula.input(place) for place, each in enumerate(outside)}
            for each in region:
                formulas[each.result] = each.result.operation.formula.given(
                    [formulas[i] for i in each.inputs]
                )
            new[node.result] = Node(
                Map(formulas[node.result]), [new[each] for each in outside], _origins(*region)
            ).result
    return graph.with_roots(new.__getitem__)


def _into_epilogues(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Tensor | None:
        hosts = [
            place
            for place, before in enumerate(old.inputs if isinstance(node.operation, Map) else ())
            if before.operation.takes_epilogue
            and graph.is_private(before)
            and before.shape == node.result.shape
        ]
        if not hosts:
            return None
        host = node.inputs[hosts[-1]].node  # the last to be computed
        formula, others = _around(node, hosts[-1])
        return Node(
            Fused(host.operation, len(host.inputs), epilogue=formula),
            [*host.inputs, *others],
            _origins(host, node),
        ).result

    return graph.rewritten(rule)


def _into_prologues(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Tensor | None:
        core = core_of(node.operation)
        if (
            not (core.takes_prologue and isinstance((x := node.inputs[0]).operation, Map))
            or node.inputs.count(x) > 1
        ):
            return None
        whole = [place for place, each in enumerate(x.inputs) if each.shape == x.shape]
        pays = x.operation.formula != COPY and (x.operation.formula.is_cheap or not core.reloads_input)
        if not (whole and pays and graph.is_private(old.inputs[0])):
            return None
        fused, (formula, others) = Fused.of(node.operation, len(node.inputs)), _around(x.node, whole[0])
        inputs = [x.inputs[whole[0]], *node.inputs[1 : fused.arity], *others, *node.inputs[fused.arity :]]
        return Node(
            replace(fused, prologue=formula, prologue_inputs=len(others)), inputs, _origins(x.node, node)
        ).result

    return graph.rewritten(rule)


def _around(node: Node, place: int) -> tuple[Formula, list[Tensor]]:
    """Returns a map's formula with that input first, and its other inputs."""
    order = [place, *(i for i in range(len(node.inputs)) if i != place)]
    formula = node.result.operation.formula.given([Formula.input(order.index(i)) for i in range(len(order))])
    return formula, [node.inputs[i] for i in order[1:]]


def _origins(*nodes: Node) -> Origins:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))

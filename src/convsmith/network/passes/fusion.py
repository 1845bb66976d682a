"""Joins chains of maps, and puts each into the finish of the step before it or the load of the one after."""

import heapq

from convsmith.core.formula import COPY, Formula
from convsmith.core.graph import Graph, Node

HOSTS = ("conv", "pool", "reduce")
MOST_INPUTS, MOST_MAPS = 12, 40  # in one formula


def fuse(graph: Graph) -> Graph:
    return _into_loads(_into_finishes(_joined(graph)))


def _joined(graph: Graph) -> Graph:
    """From the outputs back, a map takes in each one that only it and those it has taken in use."""
    places = {node: place for place, node in enumerate(graph.nodes)}
    members: dict[Node, list[Node]] = {}
    taken: set[Node] = set()
    for root in (node for node in reversed(graph.nodes) if node.kind == "map" and node not in taken):
        inside, inputs = {root}, set(root.inputs)
        waiting = sorted(-places[each] for each in inputs)
        while waiting and len(inside) < MOST_MAPS:
            node = graph.nodes[-heapq.heappop(waiting)]
            is_own = node.kind == "map" and node not in graph.results and inside.issuperset(graph.users[node])
            if is_own and node.shape == root.shape and len(inputs.union(node.inputs)) <= MOST_INPUTS + 1:
                for each in set(node.inputs) - inputs:
                    heapq.heappush(waiting, -places[each])
                inside.add(node)
                inputs = inputs.union(node.inputs) - {node}
        members[root] = sorted(inside, key=places.__getitem__)
        taken |= inside - {root}
    return Graph(graph.inputs, _with_regions(graph, members))


def _with_regions(graph: Graph, members: dict[Node, list[Node]]) -> dict[str, Node]:
    new: dict[Node, Node] = {}
    for node in (node for node in graph.nodes if node.kind != "map" or node in members):
        region = members.get(node, [node])
        outside = list(dict.fromkeys(i for each in region for i in each.inputs if i not in region))
        if node.kind != "map":
            new[node] = node.changed([new[each] for each in node.inputs]) if node.inputs else node
            continue
        formulas = {each: Formula.input(place) for place, each in enumerate(outside)}
        for each in region:
            formulas[each] = each["formula"].given([formulas[i] for i in each.inputs])
        new[node] = node.changed([new[each] for each in outside], formula=formulas[node])
        new[node].origins = tuple(dict.fromkeys(origin for each in region for origin in each.origins))
    return {name: new[node] for name, node in graph.outputs.items()}


def _into_finishes(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        hosts = [
            place
            for place, (each, before) in enumerate(zip(node.inputs, old.inputs, strict=True))
            if node.kind == "map"
            and before.kind in HOSTS
            and graph.is_private(before)
            and each.shape == node.shape
        ]
        if not hosts:
            return None
        host = node.inputs[hosts[-1]]  # the last to be computed
        formula, others = _around(node, hosts[-1])
        fused = host.changed([*host.inputs, *others], finish=formula, finish_inputs=len(others))
        fused.dtype, fused.origins = (
            node.dtype,
            (*host.origins, *(o for o in node.origins if o not in host.origins)),
        )
        return fused

    return graph.rewritten(rule)


def _into_loads(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if node.kind not in HOSTS or node.inputs[0].kind != "map" or node.inputs.count(node.inputs[0]) > 1:
            return None
        feeder = node.inputs[0]
        whole = [place for place, each in enumerate(feeder.inputs) if each.shape == feeder.shape]
        if not whole or not graph.is_private(old.inputs[0]) or not _pays(node, feeder["formula"]):
            return None
        formula, others = _around(feeder, whole[0])
        fused = node.changed([feeder.inputs[whole[0]], *others, *node.inputs[1:]], load=formula)
        fused.origins = (*(o for o in feeder.origins if o not in node.origins), *node.origins)
        return fused

    return graph.rewritten(rule)


def _pays(host: Node, formula: Formula) -> bool:
    """Where windows overlap, an element is loaded more than once."""
    if host.kind == "reduce":
        return formula != COPY
    window = host["problem"]._axes if host.kind == "conv" else host["window"]
    return formula != COPY and (formula.is_cheap or all(axis.kernel <= axis.stride for axis in window))


def _around(node: Node, place: int) -> tuple[Formula, list[Node]]:
    """A map's formula with that input first, and its other inputs."""
    order = [place, *(i for i in range(len(node.inputs)) if i != place)]
    formula = node["formula"].given([Formula.input(order.index(i)) for i in range(len(order))])
    return formula, [node.inputs[i] for i in order[1:]]

"""Finds a product, elementwise arithmetic, a softmax and a second product, and makes them one operation."""

from collections.abc import Sequence
from typing import NamedTuple

from convsmith.core.formula import COPY, Formula
from convsmith.core.sizes import Dim, is_dynamic
from convsmith.graph.attention import Attention
from convsmith.graph.elementwise import Map
from convsmith.graph.matmul import MatMul
from convsmith.graph.normalization import Empty, Softmax
from convsmith.graph.structure import Graph, Node, Origins, Tensor
from convsmith.graph.views import Reshape, expand, reshape

MOST_STEPS, MOST_CHANNELS = 8, 1024
_UNLESS_NAN = Formula.of("where", Formula.input(0), 0, Formula.input(1))


class _Scores(NamedTuple):
    """A product of the first two tensors, which has passed through the formula with the others."""

    tensors: list[Tensor]
    formula: Formula
    origins: Origins


def find_attention(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Tensor | None:
        if not isinstance(node.operation, MatMul) or node.result.dtype != "float32":
            return None
        (weights, v), found = node.inputs, _softmax_of(graph, node.inputs[0], old.inputs[0])
        scores = found and _scores_of(graph, found[0].inputs[0], found[1].inputs[0], MOST_STEPS)
        if not (found and scores) or weights.shape[:-2] != node.result.shape[:-2]:
            return None
        q, k, *others = (_rebatched(each, found[0].shape[:-2], weights.shape[:-2]) for each in scores.tensors)
        if is_dynamic(q.shape[-1], v.shape[-1]) or max(q.shape[-1], v.shape[-1]) > MOST_CHANNELS:
            return None
        origins = tuple(dict.fromkeys((*scores.origins, *found[0].node.origins, *node.origins)))
        result = Node(Attention(scores.formula, found[2]), [q, k, v, *others], origins).result
        return result if result.shape == node.result.shape else None

    return graph.rewritten(rule)


def _softmax_of(graph: Graph, new: Tensor, old: Tensor) -> tuple[Tensor, Tensor, Empty] | None:
    """Returns the softmax that gives these weights, as it is and as it was, and its rule for empty rows."""
    if not graph.is_private(old):
        return None
    if _moves_only_batch(old):
        return _softmax_of(graph, new.inputs[0], old.inputs[0])
    empty: Empty | None = None
    if old.operation == Map(
        _UNLESS_NAN
    ):  # as PyTorch's exporter writes a softmax that is safe from masked rows
        (test, inner), is_nan = old.inputs, getattr(old.inputs[0].operation, "operator", None) == "is_nan"
        if not (
            is_nan and test.inputs == (inner,) and graph.is_private(test) and len(graph.users[inner]) == 2
        ):
            return None
        new, old, empty = new.inputs[1], inner, "zero"
    is_softmax = isinstance(old.operation, Softmax) and old.operation.axes == (old.rank - 1,)
    return (new, old, empty or old.operation.empty) if is_softmax and old not in graph.exposed else None


def _scores_of(graph: Graph, new: Tensor, old: Tensor, steps: int) -> _Scores | None:
    if not (steps and graph.is_private(old)):
        return None
    if isinstance(old.operation, MatMul):
        return _Scores(list(new.inputs), COPY, old.node.origins) if old.dtype == "float32" else None
    if _moves_only_batch(old):
        found = _scores_of(graph, new.inputs[0], old.inputs[0], steps - 1)
        batches = old.inputs[0].shape[:-2], old.shape[:-2]
        return found and found._replace(tensors=[_rebatched(each, *batches) for each in found.tensors])
    for place, each in enumerate(old.inputs if isinstance(old.operation, Map) else ()):
        if each.shape == old.shape and (found := _scores_of(graph, new.inputs[place], each, steps - 1)):
            tensors = [*found.tensors, *(x for i, x in enumerate(new.inputs) if i != place)]
            inputs = [Formula.input(i) for i in range(len(found.tensors) - 1, len(tensors) - 1)]
            formula = old.operation.formula.given([*inputs[:place], found.formula, *inputs[place:]])
            return _Scores(tensors, formula, (*found.origins, *old.node.origins))
    return None


def _moves_only_batch(tensor: Tensor) -> bool:
    return (
        isinstance(tensor.operation, Reshape)
        and tensor.rank > 1
        and tensor.shape[-2:] == tensor.inputs[0].shape[-2:]
    )


def _rebatched(x: Tensor, before: Sequence[Dim], after: Sequence[Dim]) -> Tensor:
    """Reshapes the batch axes of a tensor that broadcasts to `before`."""
    if before == after:
        return x
    if all(size == 1 for size in x.shape[:-2]):
        return reshape(x, (*[1] * len(after), *x.shape[-2:]))
    return reshape(expand(x, (*before, *x.shape[-2:])), (*after, *x.shape[-2:]))

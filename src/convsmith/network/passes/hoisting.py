"""Moves maps ahead of transposes and reshapes, so that they meet the step that makes their input."""

from collections.abc import Sequence

from convsmith.core.sizes import Dim
from convsmith.graph.elementwise import Map
from convsmith.graph.structure import Graph, Node, Tensor
from convsmith.graph.views import Reshape, Transpose, inverse, reshape, transpose


def hoist_maps(graph: Graph) -> Graph:
    return graph.rewritten(lambda node, _: _hoisted(node))


def _hoisted(node: Node, followed: int | None = None) -> Tensor | None:
    """It follows one input only, since each move puts a view on the others."""
    operation, shape = node.operation, node.result.shape
    if isinstance(operation, Transpose):  # two that now follow each other may cancel
        return transpose(node.inputs[0], operation.order)
    if isinstance(operation, Reshape):
        return reshape(node.inputs[0], shape)
    for place, view in enumerate(node.inputs if isinstance(operation, Map) else ()):
        if followed not in (None, place) or view.shape != shape or not _is_view_of_a_step(view):
            continue
        if isinstance(view.operation, Transpose):
            moved = node.on([transpose(each, inverse(view.operation.order)) for each in node.inputs])
            return transpose(_hoisted(moved, place) or moved.result, view.operation.order)
        shapes = [_before_reshape(each.shape, shape, view.inputs[0].shape) for each in node.inputs]
        if None not in shapes:
            moved = node.on(
                [reshape(each, sizes or ()) for each, sizes in zip(node.inputs, shapes, strict=True)]
            )
            return reshape(_hoisted(moved, place) or moved.result, shape)
    return None


def _is_view_of_a_step(view: Tensor) -> bool:
    source = view
    while isinstance(source.operation, Transpose | Reshape):
        source = source.inputs[0]
    return source is not view and (isinstance(source.operation, Map) or source.operation.takes_epilogue)


def _before_reshape(operand: Sequence[Dim], after: Sequence[Dim], before: Sequence[Dim]) -> list[Dim] | None:
    """Returns an operand's shape ahead of the reshape, if that is sure to be a view."""
    if all(size == 1 for size in operand):
        return [1] * len(before)
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return list(before) if operand == after else None
    sizes = (own for own, whole in zip(operand, after, strict=True) if whole != 1)
    return [1 if size == 1 else next(sizes) for size in before]

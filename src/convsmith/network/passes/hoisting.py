"""Moves maps ahead of transposes and reshapes, so that they meet the step that makes their input."""

from convsmith.core.graph import Graph, Node, inverse, reshape, transpose


def hoist_maps(graph: Graph) -> Graph:
    return graph.rewritten(lambda node, _: _hoisted(node))


def _hoisted(node: Node, followed: int | None = None) -> Node:
    """It follows one input only, since each move puts a view on the others."""
    if node.kind == "transpose":  # two that now follow each other may cancel
        return transpose(node.inputs[0], node["order"])
    if node.kind == "reshape":
        return reshape(node.inputs[0], node.shape)
    for place, view in enumerate(node.inputs if node.kind == "map" else ()):
        if followed not in (None, place):
            continue
        if view.shape != node.shape or view.kind not in ("transpose", "reshape") or not _is_computed(view):
            continue
        shape = view.inputs[0].shape
        if view.kind == "transpose":
            inputs = [transpose(each, inverse(view["order"])) for each in node.inputs]
            return transpose(_hoisted(node.changed(inputs, shape), place), view["order"])
        shapes = [_before_reshape(each.shape, node.shape, shape) for each in node.inputs]
        if None not in shapes:
            inputs = [reshape(each, sizes or ()) for each, sizes in zip(node.inputs, shapes, strict=True)]
            return reshape(_hoisted(node.changed(inputs, shape), place), node.shape)
    return node


def _is_computed(view: Node) -> bool:
    while view.kind in ("transpose", "reshape"):
        view = view.inputs[0]
    return view.kind in ("conv", "map", "pool", "reduce")


def _before_reshape(
    operand: tuple[int, ...], after: tuple[int, ...], before: tuple[int, ...]
) -> list[int] | None:
    """An operand's shape ahead of the reshape, if that is sure to be a view."""
    if all(size == 1 for size in operand):
        return [1] * len(before)
    if [size for size in before if size > 1] != [size for size in after if size > 1]:
        return list(before) if operand == after else None
    sizes = (own for own, whole in zip(operand, after, strict=True) if whole > 1)
    return [next(sizes) if size > 1 else 1 for size in before]

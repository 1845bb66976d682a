"""Whether a network treats its images alike and each by itself. Then any batch runs, piece by piece."""

import math
from collections.abc import Collection

import numpy as np

from convsmith.core.graph import Graph, Node


class _Mixed(Exception):
    pass


def keeps_images_apart(graph: Graph, batched: Collection[str], batch: int) -> bool:
    """Follows the axis that holds the images, from the inputs named to the first axis of every output."""
    axes = {node: 0 for node in graph.inputs if node["name"] in batched}
    try:
        for node in graph.nodes:
            if any(each in axes for each in node.inputs):
                axes[node] = _axis_after(node, [axes.get(each) for each in node.inputs], batch)
    except _Mixed:
        return False
    return all(axes.get(node) == 0 for node in graph.outputs.values())


def computes_alike(a: Graph, b: Graph) -> bool:
    """For one model read at two batch sizes: whether the size itself has entered the arithmetic."""

    def arithmetic(graph: Graph) -> list[object]:
        maps = (node for node in graph.nodes if node.kind == "map")
        return [
            (n["formula"], [np.ravel(c["value"]).tobytes() for c in n.inputs if c.kind == "constant"])
            for n in maps
        ]

    return arithmetic(a) == arithmetic(b)


def _axis_after(node: Node, axes: list[int | None], batch: int) -> int:
    (axis, *others), x = {axis for axis in axes if axis is not None}, node.inputs[0]
    if others:
        raise _Mixed
    if node.kind == "transpose":
        return int(node["order"].index(axis))
    if node.kind == "reshape":
        ahead = math.prod(x.shape[:axis])
        found = [
            i for i, size in enumerate(node.shape) if math.prod(node.shape[:i]) == ahead and size % batch == 0
        ]
        is_apart, axis = bool(found), found[0] if found else 0
    elif node.kind in ("map", "concat"):
        shared = (each for each, own in zip(node.inputs, axes, strict=True) if own is None)
        is_apart = axis != node.attributes.get("axis") and all(_is_uniform(each, axis) for each in shared)
    elif node.kind == "conv" and axis > 1:  # the rows of a matrix product
        along = node["problem"]._axes[axis - 2]
        is_apart = (along.kernel, along.stride, along.before, along.out) == (1, 1, 0, along.size)
    elif node.kind in ("conv", "pool", "foreign"):
        is_apart = axis == 0 and node.attributes.get("keeps_images_apart", True) and None not in axes
    elif node.kind in ("quantize", "dequantize"):
        is_apart = node["scale"].size == 1 or node["scale"].shape[axis] == 1
    elif node.kind == "pad":
        is_apart = not any(node["pairs"][axis]) and axes[1] is None
    else:
        is_apart = axis not in (node.attributes.get("axis"), *node.attributes.get("axes", ()))
    if not is_apart:
        raise _Mixed
    return axis


def _is_uniform(node: Node, axis: int) -> bool:
    """Along that axis."""
    if node.kind == "constant":
        return bool((node["value"] == node["value"].take([0], axis)).all())
    return (node.inputs[0] if node.kind == "expand" else node).shape[axis] == 1

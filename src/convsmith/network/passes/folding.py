"""Folds constants that scale or shift a convolution's channels, such as a BatchNorm's, into its weights."""

import numpy as np

from convsmith.core.formula import Formula
from convsmith.core.graph import Graph, Node, constant

_BY_CONSTANT = {
    Formula.of(name, Formula.input(0), Formula.input(1)): name for name in ("add", "sub", "mul", "div")
}


def fold_scales(graph: Graph) -> Graph:
    def rule(node: Node, old: Node) -> Node | None:
        if (found := _affine(node)) and graph.is_private(old.inputs[node.inputs.index(found[0])]):
            x, scale, shift = found
            if x.kind == "conv" and x.dtype == "float32":
                return _into_weights(x, scale, shift, node)
            if (inner := _affine(x)) and inner[0].kind == "conv" and inner[0].dtype == "int32":
                return _merged(inner, scale, shift)
        return None

    return graph.rewritten(rule)


def _affine(node: Node) -> tuple[Node, np.ndarray, np.ndarray] | None:
    """`x`, `scale` and `shift`, if the node is `x * scale + shift` with one finite pair for each channel."""
    operator = _BY_CONSTANT.get(node["formula"]) if node.kind == "map" and node.rank > 2 else None
    if not operator:
        return None
    x, other = node.inputs
    if x.kind == "constant" and operator in ("add", "mul"):
        x, other = other, x
    if other.kind != "constant" or x.shape != node.shape or other.size != other.shape[1]:
        return None
    values = np.broadcast_to(other["value"].ravel().astype("float64"), node.shape[1])
    with np.errstate(divide="ignore"):
        scale = {"mul": values, "div": 1 / values}.get(operator, np.ones_like(values))
    shift = {"add": values, "sub": -values}.get(operator, np.zeros_like(values))
    return (x, scale, shift) if np.isfinite([scale, shift]).all() else None


def _into_weights(conv: Node, scale: np.ndarray, shift: np.ndarray, folded: Node) -> Node:
    weights, groups = conv["weights"], conv["problem"].groups
    if (scale != 1).any():
        by_weight = (groups, -1, 1, 1) if conv["problem"].direction == "forward" else (groups, 1, -1, 1)
        grouped = weights["value"].reshape(groups, weights.shape[0] // groups, weights.shape[1], -1)
        weights = constant((grouped * scale.astype("float32").reshape(by_weight)).reshape(weights.shape))
    bias = constant((conv["bias"]["value"] * scale + shift).astype("float32"))
    result = conv.changed(conv.inputs, weights=weights, bias=bias)
    result.origins += folded.origins
    return result


def _merged(inner: tuple[Node, np.ndarray, np.ndarray], scale: np.ndarray, shift: np.ndarray) -> Node | None:
    """The scales on both sides of an integer convolution become one."""
    sums, own_scale, own_shift = inner
    if own_shift.any() or shift.any():
        return None
    return sums * (own_scale * scale).astype("float32").reshape(-1, *[1] * (sums.rank - 2))

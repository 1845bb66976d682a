"""A tensor can lie in only one concatenation. So one that repeats a run of parts takes their whole."""

from collections.abc import Sequence

from convsmith.graph.concat import Concat, concat
from convsmith.graph.operation import Run
from convsmith.graph.structure import Graph, Node, Tensor
from convsmith.graph.views import Slice


def share_concats(graph: Graph) -> Graph:
    wholes: dict[tuple[Tensor, int], Tensor] = {}  # concatenations, by their first part and their axis

    def whole_at(parts: Sequence[Tensor], axis: int) -> tuple[Tensor, int]:
        """Returns what the first few parts are together, and how many those are."""
        first, covered = parts[0], 0
        if (earlier := wholes.get((first, axis))) and tuple(parts[: len(earlier.inputs)]) == earlier.inputs:
            return earlier, len(earlier.inputs)
        for count, part in enumerate(parts, 1):  # as after a split
            if part.operation != Slice(axis, Run(covered, part.shape[axis])) or part.inputs != first.inputs:
                break
            if (covered := covered + part.shape[axis]) == part.inputs[0].shape[axis]:
                return part.inputs[0], count
        return first, 1

    def rule(node: Node, _: Node) -> Tensor | None:
        if not isinstance(node.operation, Concat):
            return None
        parts, axis, start = list(node.inputs), node.operation.axis, 0
        while start < len(parts):
            whole, count = whole_at(parts[start:], axis)
            parts[start : start + count] = [whole]
            start += count == 1
        result = node.result if tuple(parts) == node.inputs else concat(parts, axis)
        if isinstance(result.operation, Concat) and len(parts) > 1:
            wholes.setdefault((parts[0], axis), result)
        return result

    return graph.rewritten(rule)

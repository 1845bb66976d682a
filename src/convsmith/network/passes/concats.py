"""A tensor can lie in only one concatenation. So one that repeats a run of parts takes their whole."""

from collections.abc import Sequence

from convsmith.core.graph import Graph, Node, Run, concat


def share_concats(graph: Graph) -> Graph:
    wholes: dict[tuple[Node, int], Node] = {}  # concatenations, by their first part and their axis

    def whole_at(parts: Sequence[Node], axis: int) -> tuple[Node, int]:
        """What the first few parts are together, and how many those are."""
        first = parts[0]
        if (earlier := wholes.get((first, axis))) and tuple(parts[: len(earlier.inputs)]) == earlier.inputs:
            return earlier, len(earlier.inputs)
        if first.kind == "slice" and first["axis"] == axis:  # as after a split
            source, covered = first.inputs[0], 0
            for count, part in enumerate(parts, 1):
                is_next = part.kind == "slice" and part["kept"] == Run(covered, part.shape[axis])
                if not is_next or part.inputs != (source,) or part["axis"] != axis:
                    break
                if (covered := covered + part.shape[axis]) == source.shape[axis]:
                    return source, count
        return first, 1

    def rule(node: Node, _: Node) -> Node | None:
        if node.kind != "concat":
            return None
        parts, axis, start = list(node.inputs), node["axis"], 0
        while start < len(parts):
            whole, count = whole_at(parts[start:], axis)
            parts[start : start + count] = [whole]
            start += count == 1
        result = concat(parts, axis)
        if len(parts) > 1:
            wholes.setdefault((parts[0], axis), result)
        return result

    return graph.rewritten(rule)

"""Expand, depthwise and project, band by band, so that the wide tensors never leave the cores' own caches.

Each band of the chain's result gets a copy of the chain, on slices. So the kernels are the usual ones, and
the arena gives every band the same memory. The rows that two bands' windows share are expanded twice.
"""

import hashlib
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from convsmith.core.graph import Graph, Node, Run, concat, sliced
from convsmith.core.hardware import Machine

ALGORITHM = "bands"  # in records
ROWS = 2  # the axis
MOST_REPEATED = 0.08  # of the expansion, by default
LEAST_OVERFLOW = 3  # times the threads' L2 caches; below it, the shorter steps cost what the caches gain
MOST_BANDS = 32


class Chain(NamedTuple):
    layers: tuple[Node, ...]

    @property
    def key(self) -> str:
        problems = [str(node["problem"]) for node in self.layers]
        return f"{problems[1]} in chain {hashlib.sha256(repr(problems).encode()).hexdigest()[:12]}"

    @property
    def rows(self) -> int:
        return self.layers[-1].shape[ROWS]

    def band_counts(self) -> list[int]:
        """For each height of band, the fewest that cover the rows."""
        heights = (-(-self.rows // count) for count in range(1, min(self.rows, MOST_BANDS) + 1))
        return sorted({-(-self.rows // height) for height in heights})

    def rival_counts(self, machine: Machine) -> list[int]:
        """What the search tries: none, and bands of half, once and twice the threads' L2 caches."""
        wanted = [
            self._wide_bytes / (share * machine.threads * machine.l2) for share in (math.inf, 1, 0.5, 2)
        ]
        nearest = (min(self.band_counts(), key=lambda count: abs(count - each)) for each in wanted)
        return [count for count in dict.fromkeys(nearest) if count != self.usual_bands(machine)]

    @property
    def _wide_bytes(self) -> int:
        return sum(node.size * np.dtype(node.dtype).itemsize for node in self.layers[:-1])

    def usual_bands(self, machine: Machine) -> int:
        """Without the projection, one wide tensor leaves the caches anyway."""
        room, window = machine.threads * machine.l2, self.layers[1]["problem"]._axes[0]
        if len(self.layers) < 3 or self._wide_bytes < LEAST_OVERFLOW * room:
            return 1
        shared_rows = max(window.span - window.stride, 0)
        cheap = [n for n in self.band_counts() if (n - 1) * shared_rows <= MOST_REPEATED * window.size]
        return next((n for n in cheap if self._wide_bytes <= n * room), 1)


def find_chains(graph: Graph) -> list[Chain]:
    chains, taken = [], set[Node]()
    for node in filter(_is_depthwise, graph.nodes):
        before, after = node.inputs[0], graph.users[node][:1]
        if _is_convolution(before) and _feeds_only(graph, before, node) and before not in taken:
            after = [each for each in after if _is_pointwise(each) and _feeds_only(graph, node, each)]
            chains.append(Chain((before, node, *after)))
            taken.update(chains[-1].layers)
    return chains


def in_bands(graph: Graph, counts: Mapping[Chain, int]) -> Graph:
    ends = {chain.layers[-1]: chain for chain in counts}

    def rule(node: Node, old: Node) -> Node | None:
        if (chain := ends.get(old)) is None:
            return None
        edges = [*range(0, chain.rows, -(-chain.rows // counts[chain])), chain.rows]
        return concat(
            [_band(node, range(*pair), len(chain.layers), chain.key) for pair in itertools.pairwise(edges)],
            ROWS,
        )

    return graph.rewritten(rule)


def _band(node: Node, rows: range, layers: int, key: str) -> Node:
    if not layers:
        return _rows_of(node, rows)
    window, *others = node["problem"]._axes
    first = rows.start * window.stride - window.before
    read = range(max(first, 0), min(first + (len(rows) - 1) * window.stride + window.span, window.size))
    window = window._replace(size=len(read), out=len(rows), before=read.start - first)
    loaded = len(node.inputs) - node.attributes.get("finish_inputs", 0)
    operands = [
        _rows_of(each, read if place < loaded else rows) if each.shape[ROWS] > 1 else each
        for place, each in enumerate(node.inputs)
    ]
    return node.changed(
        [_band(node.inputs[0], read, layers - 1, key), *operands[1:]],
        (*node.shape[:ROWS], len(rows), *node.shape[ROWS + 1 :]),
        problem=node["problem"]._with(axes=[window, *others]),
        chains=(key,),
    )


def _rows_of(node: Node, rows: range) -> Node:
    return sliced(node, ROWS, Run(rows.start, len(rows)))


def _is_convolution(node: Node) -> bool:
    """One of a fixed size, in which every window holds some input."""
    if node.kind != "conv" or node["problem"].direction != "forward" or node["problem"]._is_open:
        return False
    window = node["problem"]._axes[0]
    return bool(max(window.before, window.after) < window.span)


def _is_depthwise(node: Node) -> bool:
    return _is_convolution(node) and node["problem"].groups > 1 and node["problem"].w_shape[1] == 1


def _is_pointwise(node: Node) -> bool:
    return _is_convolution(node) and max(node["problem"].w_shape[2:]) == 1


def _feeds_only(graph: Graph, node: Node, user: Node) -> bool:
    return graph.is_private(node) and user.inputs[0] is node and user.inputs.count(node) == 1

"""A network as a graph of a few kinds of node, each with one result. Axes are in the model's own order.

| kind | inputs | attributes |
| --- | --- | --- |
| input, constant, size | | name; value; value, a `Size` |
| map | any, of its rank, broadcast | formula |
| conv | x | problem, weights, bias, zero points |
| pool, reduce | x | how, and window or axes |
| resample | x, table, weights | axis |
| quantize, dequantize | x | scale, zero_point |
| pad | x | pairs, mode, value |
| concat | any | axis |
| transpose, reshape, slice, expand | x | order; ; ranges; |
| foreign | any | model and keeps_images_apart; later TVM's function, and which result |

Fusion gives a conv, pool or reduce a `load` and a `finish`, whose further inputs follow x.
In a network for any size, shapes hold `Size`s too.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from .errors import ArgumentError
from .formula import COPY, Formula
from .sizes import Dim, Size, agree, is_open

VIEWS = ("transpose", "reshape", "slice", "expand")


@dataclass(eq=False, repr=False)
class Node:
    kind: str
    inputs: tuple["Node", ...]
    shape: tuple[Dim, ...]
    dtype: str
    attributes: dict[str, Any] = field(default_factory=dict)
    origins: tuple[tuple[str, str], ...] = ()  # the operators and names of the model's nodes that it does

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operator(self) -> str | None:
        """Of a map that has just one."""
        operators = self["formula"].operators if self.kind == "map" else []
        return operators[0] if len(operators) == 1 else None

    def changed(
        self, inputs: Sequence["Node"], shape: Sequence[int] | None = None, **attributes: Any
    ) -> "Node":
        shape = self.shape if shape is None else tuple(shape)
        return replace(self, inputs=tuple(inputs), shape=shape, attributes=self.attributes | attributes)

    def __add__(self, other: "Operand") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Operand") -> "Node":
        return apply("sub", self, other)

    def __mul__(self, other: "Operand") -> "Node":
        return apply("mul", self, other)

    def __truediv__(self, other: "Operand") -> "Node":
        return apply("div", self, other)


Operand = Node | np.ndarray | float | Size  # a float becomes part of the code, and an array is data


class Run(NamedTuple):
    """Like a `range`, which can't hold a `Size`."""

    start: Dim
    length: Dim
    step: int = 1


@dataclass(frozen=True)
class Graph:
    inputs: tuple[Node, ...]
    outputs: dict[str, Node]

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Those that the outputs need, each after its inputs."""
        return list(_ancestors(list(self.outputs.values()), lambda _: True))

    @functools.cached_property
    def users(self) -> dict[Node, list[Node]]:
        users = defaultdict[Node, list[Node]](list)
        for node in self.nodes:
            for each in dict.fromkeys(node.inputs):
                users[each].append(node)
        return users

    @functools.cached_property
    def results(self) -> frozenset[Node]:
        return frozenset(self.outputs.values())

    def is_private(self, node: Node) -> bool:
        """Whether only one node sees it."""
        return len(self.users[node]) == 1 and node not in self.results

    def rewritten(self, rule: Callable[[Node, Node], Node | None]) -> "Graph":
        """`rule` takes each node, on inputs that are already rewritten, and the node as it was."""
        new: dict[Node, Node] = {}
        for old in self.nodes:
            node = old.changed([new[each] for each in old.inputs]) if old.inputs else old
            new[old] = credited(rule(node, old) or node, old.origins)
        return Graph(self.inputs, {name: new[node] for name, node in self.outputs.items()})


def credited(result: Node, origins: tuple[tuple[str, str], ...]) -> Node:
    """Gives the nodes that were just made for `result` their origins."""
    for node in list(_ancestors([result], lambda node: bool(node.inputs) and not node.origins)):
        node.origins = origins
    return result


def _ancestors(roots: Sequence[Node], admits: Callable[[Node], bool]) -> Iterator[Node]:
    """Depth first, without recursion, since a graph may be thousands of nodes deep."""
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        node = next((each for each in stack[-1][1] if each not in seen and admits(each)), None)
        if node is not None:
            seen.add(node)
            stack.append((node, iter(node.inputs)))
        elif (done := stack.pop()[0]) is not None:
            yield done


def constant(value: np.ndarray) -> Node:
    value = np.asarray(value)
    return Node("constant", (), value.shape, value.dtype.name, {"value": value})


def apply(operator: str, *operands: Operand) -> Node:
    """Elementwise, in float32, with NumPy's broadcasting."""
    nodes = list(map(_as_node, operands))
    tensors = list(dict.fromkeys(each for each in nodes if isinstance(each, Node)))
    arguments = [Formula.input(tensors.index(n)) if isinstance(n, Node) else Formula.number(n) for n in nodes]
    shape = broadcast(*(each.shape for each in tensors))
    inputs = tuple(with_rank(each, len(shape)) for each in tensors)
    return Node("map", inputs, shape, "float32", {"formula": Formula.of(operator, *arguments)})


def _as_node(operand: Operand) -> Node | float:
    if isinstance(operand, Size):
        return Node("size", (), (), "int64", {"value": operand})
    return constant(operand) if isinstance(operand, np.ndarray) else operand


def broadcast(*shapes: Sequence[Dim]) -> tuple[Dim, ...]:
    result = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        if not all(agree(first, size) for size in others):
            raise ArgumentError(f"the shapes {', '.join(map(str, shapes))} can't be broadcast")
        result.append(first)
    return tuple(result[::-1])


def converted(x: Node, dtype: str) -> Node:
    """A copy in another type, which must hold its values exactly; only an output may be rounded."""
    return x if x.dtype == dtype else Node("map", (x,), x.shape, dtype, {"formula": COPY})


def with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    if not agree(math.prod(shape), x.size):
        raise ArgumentError(f"a tensor of shape {x.shape} can't take the shape {tuple(shape)}")
    if x.kind == "reshape":
        x = x.inputs[0]
    if x.kind == "constant":
        return constant(x["value"].reshape(shape))
    return x if x.shape == tuple(shape) else Node("reshape", (x,), tuple(shape), x.dtype)


def transpose(x: Node, order: Sequence[int]) -> Node:
    if x.kind == "transpose":
        x, order = x.inputs[0], [x["order"][axis] for axis in order]
    if x.kind == "constant":
        return constant(x["value"].transpose(order))
    if list(order) == list(range(x.rank)):
        return x
    return Node("transpose", (x,), tuple(x.shape[axis] for axis in order), x.dtype, {"order": tuple(order)})


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def sliced(x: Node, axis: int, kept: Run) -> Node:
    start, length, step = kept = kept._replace(step=1) if kept.length == 1 else kept
    if x.kind == "constant" and not is_open(*kept):
        return constant(x["value"].take(range(start, start + length * step, step), axis))
    if kept == Run(0, x.shape[axis]):
        return x
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    return Node("slice", (x,), shape, x.dtype, {"axis": axis, "kept": kept})


def expand(x: Node, shape: Sequence[int]) -> Node:
    x = with_rank(x, len(shape))
    return x if x.shape == tuple(shape) else Node("expand", (x,), tuple(shape), x.dtype)


def concat(parts: Sequence[Node], axis: int) -> Node:
    first, parts = parts[0], [part for part in parts if part.shape[axis]]
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return parts[0] if len(parts) == 1 else Node("concat", tuple(parts), shape, first.dtype, {"axis": axis})


def reduce(how: str, x: Node, axes: Sequence[int]) -> Node:
    """The axes stay, with a size of 1."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Node("reduce", (x,), shape, x.dtype, {"how": how, "axes": tuple(axes)})


def mean(x: Node, axes: Sequence[int]) -> Node:
    total, count = reduce("sum", x, axes), math.prod(x.shape[axis] for axis in axes)
    return total / count if is_open(count) else total * (1 / count)


def resample(x: Node, axis: int, table: np.ndarray, weights: np.ndarray | None = None) -> Node:
    """Output `o` along the axis is the sum over `t` of `weights[o, t] * x[table[o, t]]`."""
    tables = [table.astype("int32"), *([] if weights is None else [weights.astype("float32")])]
    shape = (*x.shape[:axis], len(table), *x.shape[axis + 1 :])
    return Node("resample", (x, *map(constant, tables)), shape, x.dtype, {"axis": axis})

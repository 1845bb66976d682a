"""A graph of ATen operators, with its weights' values, as a `Graph`."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from convsmith.core import graph
from convsmith.core.errors import Error, UnsupportedError
from convsmith.core.graph import Graph, Node
from convsmith.core.sizes import (
    Dim,
    NeedsNumberError,
    Unknowns,
    is_open,
    larger,
    require,
    smaller,
    typical_shape,
)
from convsmith.network.planning import Reading

from ._aten import BY_OPERATOR

_SYMPY: dict[str, Any] = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}
_SYMPY |= {"Mod": operator.mod, "PythonMod": operator.mod, "Max": larger, "Min": smaller}


def value_of(node: fx.Node) -> Any:
    """What tracing says it will be: a fake tensor, a symbolic number, or a sequence of those."""
    return node.meta.get("val")


def memory_order(tensor: Tensor) -> list[int]:
    """The batch stays first."""
    strides = [hint(each, 0) for each in tensor.stride()]
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
    return [0, *(axis for axis in order if axis)] if order and hint(tensor.shape[0], 0) == 1 else order


def is_taken(node: fx.Node, constants: set[fx.Node]) -> bool:
    """Found by translating it alone."""
    if node.target is operator.getitem:
        return is_taken(node.all_input_nodes[0], constants)
    if node.target not in BY_OPERATOR:
        return False
    reader = _Reader(scale=2)
    try:
        for each in node.all_input_nodes:
            if each in constants:
                reader.constant(each, np.broadcast_to(np.float32(1), tuple(map(hint, value_of(each).shape))))
            elif isinstance(value_of(each), Tensor):
                reader.input(each)
        result = reader.translated(node)
    except (Error, ValueError, TypeError, IndexError):
        return False
    return isinstance(result, Node) or all(user.args[1] < len(result) for user in node.users)


def read(piece: fx.Graph, constants: Mapping[fx.Node, Any], scale: int) -> Reading:
    """`constants` has the value of each node that depends on nothing else. `scale` is a symbolic batch."""
    reader, (*nodes, end) = _Reader(scale), piece.nodes
    for node in nodes:
        if node in constants:
            if any(user not in constants for user in node.users):
                reader.constant(node, constants[node].detach().resolve_neg().numpy())
        elif node.op != "placeholder":
            reader.translated(node)
        elif isinstance(value_of(node), Tensor):
            reader.input(node)
    outputs = {n.name: graph.transpose(reader.nodes[n], memory_order(value_of(n))) for n in end.args[0]}
    unknowns = reader.unknowns if len(reader.unknowns.names) > 1 else None
    return Reading("the graph", Graph(tuple(reader.inputs), outputs), [], reader.batched, [], unknowns)


class _Reader:
    def __init__(self, scale: int) -> None:
        self.nodes, self.inputs, self.batched = dict[fx.Node, Any](), list[Node](), list[str]()
        self.unknowns, self._scale, self._sizes = Unknowns(), scale, dict[Any, Dim]()
        self._batch = None

    def constant(self, node: fx.Node, array: np.ndarray) -> None:
        _require_float32(value_of(node))
        self.nodes[node] = graph.constant(array)

    def input(self, node: fx.Node) -> None:
        """It comes with its axes in the order of its memory."""
        _require_float32(value := value_of(node))
        order, shape = memory_order(value), []
        for place, size in enumerate(value.shape[axis] for axis in order):
            if (formula := _formula(size)) is not None:
                if not self._sizes and place == order[0] == 0:
                    self._batch, self._sizes[formula] = formula, self._scale
                if formula not in self._sizes:
                    self._sizes[formula] = self.unknowns.named(f"{node.name}.shape[{place}]", hint(size))
                if (formula == self._batch) != (place == 0):
                    raise NeedsNumberError
                self.batched += [node.name] * (place == 0)
            shape.append(self._size(size))
        self.inputs.append(Node("input", (), tuple(shape), "float32", {"name": node.name}))
        self.nodes[node] = graph.transpose(self.inputs[-1], graph.inverse(order))

    def translated(self, node: Any) -> Any:
        if node.target is operator.getitem:
            self.nodes[node] = self.nodes[node.args[0]][node.args[1]]
            return self.nodes[node]
        if node.target is torch.ops.aten.as_strided.default and not _moves_nothing(node):
            raise UnsupportedError("it depends on how PyTorch lays the tensor out")
        declared = node.target._schema.arguments
        given = [*node.args, *(node.kwargs.get(a.name, a.default_value) for a in declared[len(node.args) :])]
        with self.unknowns.asked_by(node.name):
            made = BY_OPERATOR[node.target](*map(self._argument, given))
            results, values = ([made], [value_of(node)]) if isinstance(made, Node) else (made, value_of(node))
            for result, value in zip(results, values, strict=False):
                self._check(result, value)
                graph.credited(result, ((node.target.__name__, node.name),))
        self.nodes[node] = made
        return made

    def _argument(self, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [self._argument(each) for each in given]
        if not isinstance(given, fx.Node):
            return given
        return self.nodes[given] if given in self.nodes else self._size(value_of(given))

    def _check(self, result: Node, value: Tensor) -> None:
        _require_float32(value)
        formulas = [_formula(size) for size in value.shape]
        fixed = all(
            f is not None or own == size
            for f, own, size in zip(formulas, result.shape, value.shape, strict=True)
        )
        sizes = zip(result.shape, typical_shape(result.shape), value.shape, strict=True)
        follows = all(
            usual == hint(size) for own, usual, size in sizes if is_open(own) and self._batch is None
        )
        is_filled = all(require(size - 1, "would have no output") for size in result.shape)
        if not (fixed and follows and is_filled and math.prod(typical_shape(result.shape)) < 2**31):
            raise UnsupportedError("PyTorch gives it another shape")
        for formula, own in zip(formulas, result.shape, strict=True):
            if formula is not None:
                self._sizes.setdefault(formula, own)

    def _size(self, size: Any) -> Dim:
        if not isinstance(size, int | torch.SymInt):
            raise NeedsNumberError
        return hint(size) if (formula := _formula(size)) is None else self._evaluated(formula)

    def _evaluated(self, formula: Any) -> Dim:
        if formula in self._sizes or formula.is_Integer:
            return self._sizes.get(formula) or int(formula)
        arguments: Sequence[Any] = formula.args
        if formula.is_Pow and arguments[1].is_Integer and arguments[1] > 0:
            return math.prod([self._evaluated(arguments[0])] * int(arguments[1]))
        if type(formula).__name__ not in _SYMPY:
            raise NeedsNumberError
        return functools.reduce(_SYMPY[type(formula).__name__], map(self._evaluated, arguments))


def _moves_nothing(node: fx.Node) -> bool:
    """Global pooling in channels-last ends in an `as_strided` that only changes strides of axes of size 1."""
    old, new = value_of(node.all_input_nodes[0]), value_of(node)
    if not statically_known_true(
        sym_eq((*old.shape, old.storage_offset()), (*new.shape, new.storage_offset()))
    ):
        return False
    return all(
        statically_known_true(size == 1) or statically_known_true(before == after)
        for size, before, after in zip(old.shape, old.stride(), new.stride(), strict=True)
    )


def is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float32 and value.is_cpu and not value.is_sparse


def _require_float32(value: Any) -> None:
    if not is_float32(value):
        raise UnsupportedError("it is not a float32 tensor on the CPU")


def _formula(size: Any) -> Any:
    """None for a number."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else None


def hint(size: Any, unknown: int | None = None) -> int:
    """Its value in the call that was traced. Unlike `int`, this adds no guard."""
    traced = size.node.hint if isinstance(size, torch.SymInt) else size
    if (traced := unknown if traced is None else traced) is None:
        raise NeedsNumberError
    return int(traced)

"""One node, with a view for each of its tensors, as a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convsmith.core.elements import ELEMENTS
from convsmith.core.formula import COPY, Formula
from convsmith.core.operands import Fusion, Operand, merged_axes
from convsmith.core.quant import Quant
from convsmith.core.sizes import Dim
from convsmith.graph.convolution import Conv
from convsmith.graph.elementwise import Map
from convsmith.graph.fused import Fused
from convsmith.graph.matmul import MatMul
from convsmith.graph.operation import Operation
from convsmith.graph.step import StepProblem
from convsmith.graph.structure import Node, Origins, input_of
from convsmith.runtime.kernel import parameters_for
from convsmith.runtime.tiles import Rows

from .views import View

MOST_REPEATED = 0.25  # of the steps; beyond that, four instructions for every step are faster


class Carry(NamedTuple):
    """A copy that keeps rows for a later tile."""

    to: View
    source: View
    bytes: Dim
    period: int


class Tile(NamedTuple):
    """Says that a step runs tile by tile."""

    group: object  # the same for the steps that advance together
    rows: Rows
    symbols: int  # that come before its own
    before: Sequence[Carry]
    after: Sequence[Carry]


@dataclass(eq=False)
class Placed:
    """A node, with a view for each of its tensors."""

    node: Node
    inputs: Sequence[View]
    results: Sequence[View]
    keys: Sequence[str] = ()  # of the records that decide whether it is tiled
    tile: Tile | None = None
    footprint: Sequence[View] = ()  # the memory that must be alive during it

    def __post_init__(self) -> None:
        self.footprint = self.footprint or [*self.inputs, *self.results]

    def like(self, operation: Operation, inputs: Sequence[View], results: Sequence[View]) -> "Placed":
        """Returns another operation that stands for the same nodes of the model."""
        return _placed(operation, inputs, results, self.node.origins)


def mapped(formula: Formula, inputs: Sequence[View], result: View, origins: Origins) -> Placed:
    return _placed(Map(formula), [each.expanded(result.shape) for each in inputs], [result], origins)


def _placed(
    operation: Operation, inputs: Sequence[View], results: Sequence[View], origins: Origins
) -> Placed:
    return Placed(Node(operation, [input_of("", x.shape, x.dtype) for x in inputs], origins), inputs, results)


class Step(NamedTuple):
    problem: Any  # a StepProblem, or with a `fusion` a convolution's Problem
    operands: Sequence[View]  # the results last; packed weights, if there are any, go second in the call
    placed: Placed
    fusion: Fusion | None = None
    weights: Sequence[View] = ()  # what those are packed from

    @property
    def origins(self) -> Origins:
        return self.placed.node.origins or ((self.placed.node.operation.name, ""),)

    @property
    def dtype(self) -> str:
        """The type of its products' factors, or else of its result."""
        if self.fusion:
            return str(self.problem.w_dtype)
        if isinstance(self.problem.operation, MatMul):
            return self.operands[0].dtype
        return getattr(self.problem.operation, "products", self.operands[-1].dtype)

    @property
    def has_constant_weights(self) -> bool:
        return bool(self.weights) and all(each.buffer.data is not None for each in self.weights)


def step_for(placed: Placed, has_cold_weights: bool) -> Step:
    node, inputs, results = placed.node, placed.inputs, placed.results
    if isinstance(node.operation, Map):
        return _mapping(placed)
    fused = Fused.of(node.operation, len(inputs))
    (own, before, after), core = fused.parts(inputs), fused.core
    given = [*(_operand(x, fused.prologue, before) for x in own[:1]), *map(_operand, own[1:])]
    made = [_operand(results[0], fused.epilogue, after), *map(_operand, results[1:])]
    others = [
        *(each.expanded(own[0].shape) for each in before),
        *(each.expanded(results[0].shape) for each in after),
    ]
    if not isinstance(core, Conv):
        return Step(StepProblem(core, tuple(given), tuple(made)), [*own, *others, *results], placed)
    (x, w, bias), problem = own, core.problem._with(layout=given[0].access.layout.name)
    if problem.out_dtype == "int32":
        quant = Quant(x_zero_point=core.x_zero_point, w_zero_point=np.array(core.w_zero_points))
        bias = View.holding(np.asarray(parameters_for(problem, bias.buffer.data, quant)))
    return Step(
        problem,
        [x, *others, *results],
        placed,
        Fusion(
            given[0], made[0], has_cold_weights, _has_small_pairs(core, w.buffer.data), _is_symmetric(core)
        ),
        (w, bias),
    )


def _is_symmetric(conv: Conv) -> bool:
    kind = ELEMENTS[conv.problem.w_dtype]
    return kind.is_integer and kind.bits == 8 and set(conv.w_zero_points) == {kind.middle}


def _has_small_pairs(conv: Conv, w: np.ndarray | None) -> bool:
    """It counts the steps that a correction would repeat, each of four inputs and a line of outputs."""
    if w is None or not _is_symmetric(conv) or conv.is_transposed:
        return False
    centred = w.reshape(*w.shape[:2], -1).astype("int16") - conv.w_zero_points[0]
    whole = np.pad(centred, [(0, -len(w) % 16), (0, -w.shape[1] % 4), (0, 0)])
    could_saturate = np.abs(whole[:, ::2] + whole[:, 1::2]) > 128
    repeated = could_saturate.reshape(len(whole) // 16, 16, -1, 2, whole.shape[2]).any((1, 3))
    return bool(w.shape[1] >= 4 and repeated.mean() <= MOST_REPEATED)


def _mapping(placed: Placed) -> Step:
    """Merges the axes, so that maps of different shapes can share a kernel."""
    (result,) = placed.results
    views = [*(each.expanded(result.shape) for each in placed.inputs), result]
    shape, strides = merged_axes(result.shape, [view.strides for view in views], result.order)
    *given, made = (
        _operand(view._replace(shape=shape, strides=steps))
        for view, steps in zip(views, strides, strict=True)
    )
    return Step(StepProblem(placed.node.operation, tuple(given), (made,)), views, placed)


def _operand(view: View, formula: Formula = COPY, others: Sequence[View] = ()) -> Operand:
    return Operand(view.shape, view.access, formula, tuple(each.access for each in others))

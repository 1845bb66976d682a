"""One node, with a view for each of its tensors, as a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from convsmith.core.formula import COPY, Formula
from convsmith.core.graph import Node
from convsmith.core.operations import (
    Access,
    Conv,
    Foreign,
    Fused,
    Fusion,
    Map,
    Operation,
    Pool,
    Reduce,
    Resample,
)
from convsmith.runtime.kernel import parameters_for

from .views import View, merged_axes


class Step(NamedTuple):
    operation: Operation
    operands: Sequence[View]  # the result last; packed weights, if there are any, go second in the call
    origins: tuple[tuple[str, str], ...]
    constants: Sequence[np.ndarray] = ()  # what those are packed from
    chains: tuple[str, ...] = ()  # the key of the one that it is part of, if any


def step_for(node: Node, inputs: Sequence[View], result: View, has_cold_weights: bool) -> Step:
    if node.kind == "map":
        return mapping(node["formula"], inputs, result, node.origins)
    if node.kind == "resample":
        return _resampling(node, inputs, result)
    if node.kind == "foreign":
        return Step(Foreign(node["function"], node["result"], len(inputs)), [*inputs, result], node.origins)
    loaded = len(inputs) - node.attributes.get("finish_inputs", 0)
    before = [each.expanded(inputs[0].shape) for each in inputs[:loaded]]
    after = [each.expanded(result.shape) for each in (result, *inputs[loaded:])]
    operands = [*before, *after[1:], result]
    if node.kind == "reduce":
        return Step(_reduction(node, before, after), operands, node.origins)
    x, y = _fused(node, "load", [v.access for v in before]), _fused(node, "finish", [v.access for v in after])
    if node.kind == "pool":
        return Step(
            Pool(node["how"], result.shape[0], result.shape[1], node["window"], x, y), operands, node.origins
        )
    problem = node["problem"]._with(layout=x.access.layout.name)
    constants = (
        node["weights"]["value"],
        np.asarray(parameters_for(problem, node["bias"]["value"], node.attributes.get("quant"))),
    )
    operation = Conv(problem, Fusion(x, y, has_cold_weights))
    return Step(operation, operands, node.origins, constants, node.attributes.get("chains", ()))


def mapping(
    formula: Formula, inputs: Sequence[View], result: View, origins: tuple[tuple[str, str], ...]
) -> Step:
    views = [*(each.expanded(result.shape) for each in inputs), result]
    shape, accesses = _along(result.order, views)
    return Step(Map(shape, formula, tuple(accesses[:-1]), accesses[-1]), views, origins)


def _resampling(node: Node, inputs: Sequence[View], result: View) -> Step:
    (x, *tables), axis = inputs, node["axis"]
    taps = tables[0].shape[1]
    views = [x._replace(shape=result.shape, strides=tuple(s * (i != axis) for i, s in enumerate(x.strides)))]
    by_output = tuple(taps * (i == axis) for i in range(node.rank))
    views += [each._replace(shape=result.shape, strides=by_output) for each in tables]
    shape, accesses = _along(result.order, [*views, result])
    operation = Resample(shape, tuple(accesses[:-1]), accesses[-1], taps, x.shape[axis], x.strides[axis])
    return Step(operation, [*inputs, result], node.origins)


def _reduction(node: Node, before: Sequence[View], after: Sequence[View]) -> Reduce:
    """The result's strides, 0 along the reduced axes, keep those from merging with the others."""
    shape, accesses = _along(before[0].order, [*before, *after])
    x, y = _fused(node, "load", accesses[: len(before)]), _fused(node, "finish", accesses[len(before) :])
    return Reduce(node["how"], shape, tuple(not step for step in y.access.strides), x, y)


def _along(order: Sequence[int], views: Sequence[View]) -> tuple[tuple[int, ...], list[Access]]:
    shape, strides = merged_axes(views[0].shape, [view.strides for view in views], order)
    return shape, [Access(view.access.dtype, steps) for view, steps in zip(views, strides, strict=True)]


def _fused(node: Node, side: str, accesses: Sequence[Access]) -> Fused:
    return Fused(accesses[0], node.attributes.get(side, COPY), tuple(accesses[1:]))

"""Maps and resampling, in vectors along the result's memory.

    for outer axes, strip of rows:    tasks
        for block of columns:
            for row or vector:    unrolled
                y[vector] = formula(inputs)

A block is one vector; or, if an input runs across the result, a square that is transposed in registers; or,
if rows are shorter than a vector, as many whole rows as there are lanes.
"""

import math

from tvm.tirx import PrimFunc

from convsmith.core.hardware import Machine
from convsmith.core.operations import Map, Resample
from convsmith.ops import elementwise
from convsmith.ops.signature import Place
from convsmith.ops.stages import Expr, by_name, live
from convsmith.schedules.loops import loops_of
from convsmith.schedules.sizes import ceil_div, lanes_over
from convsmith.schedules.x86 import rewrites

WORTH_THREADS = 8192  # elements
LONGEST_TASK = 256  # blocks; a longer row is shared out


def schedule(operation: Map | Resample, machine: Machine) -> PrimFunc:
    signature, value, result = elementwise.declare(operation)
    *outer, columns = operation.shape
    lanes, across = machine.target.lanes, _across(operation)
    is_narrow = columns < lanes and bool(outer) and result.strides[-2:] == (columns, 1)
    is_transposed = across is not None and not is_narrow
    row_axis = across if across is not None and is_transposed else len(outer) - 1
    rows = outer.pop(row_axis) if outer else 1
    width = lanes if is_narrow else lanes_over(columns, lanes)
    height = lanes_over(rows, lanes) if is_transposed else lanes if is_narrow else 1
    axes = {
        "places": outer,
        "strip": ceil_div(rows, height),
        "block": 1 if is_narrow else ceil_div(columns, width),
    }
    axes |= {"turn": columns if is_narrow else height, "lane": width}

    def locate(place: list[Expr], strip: Expr, block: Expr, turn: Expr, lane: Expr) -> Place:
        row, column = strip * height + turn, block * width + lane
        if is_narrow:
            row, column = strip * height + (turn * width + lane) // columns, (turn * width + lane) % columns
        index = [*place[:row_axis], row, *place[row_axis:], column] if row_axis >= 0 else [column]
        return index, [row < live(rows)] * (height > 1) + [column < live(columns)] * bool(columns % width)

    def place(*index: Expr) -> Place:
        at, conditions = locate(*index)
        return result.place(at), conditions

    signature.store("result", axes, lambda *i: value(locate(*by_name(axes, i))[0]), result.tensor, place)

    sch = rewrites.start(signature)
    loops = loops_of(sch, "result")
    if math.prod(operation.shape) >= WORTH_THREADS:
        rewrites.parallelize(
            sch, *loops.places, loops.strip, *[loops.block] * (columns > LONGEST_TASK * width)
        )
    rewrites.specialize(sch, loops.strip, loops.block)
    if is_transposed:
        rewrites.vectorize_transposed(sch, across=loops.turn, lanes=loops.lane)
    else:
        sch.unroll(loops.turn)
        sch.vectorize(loops.lane)
    return signature.finish(sch)


def _across(operation: Map | Resample) -> int | None:
    """The axis along which some input lies in memory, where that is not the last."""
    crossing = (each.strides for each in operation.inputs if isinstance(operation, Map))
    return next((steps.index(1) for steps in crossing if abs(steps[-1]) > 1 and 1 in steps), None)

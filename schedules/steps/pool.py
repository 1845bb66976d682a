"""Pooling, with channels in the lanes.

for image, row, column:    tasks
    for block of channels:
        for tap:
            sums[vectors] += x[position + tap]    in registers
        finish and store
"""

import math

import numpy as np
from tvm.tirx import PrimFunc

from convsmith.core.hardware import Machine
from convsmith.core.operations import Pool
from convsmith.ops.reduction import Reduction
from convsmith.ops.signature import Place
from convsmith.ops.stages import Expr, by_name, live, reduction, stage
from convsmith.schedules.loops import loops_of, unroll
from convsmith.schedules.sizes import ceil_div, divisor_at_most, power_of_two_at_least
from convsmith.schedules.x86 import rewrites
from convsmith.targets import hints

MOST_VECTORS, MOST_UNROLLED_TAPS = 4, 9


def schedule(operation: Pool, machine: Machine) -> PrimFunc:
    window = [axis.unsettled() for axis in operation.axes]
    channels, head = operation.channels, (operation.batch, operation.channels)
    out, kernel = [axis.out for axis in window], [axis.kernel for axis in window]
    defined = Reduction(operation, (*head, *(axis.size for axis in window)), (*head, *out))
    widest = np.dtype("float32" if operation.y.formula.operators else defined.dtype).itemsize
    lanes = min(machine.target.vector_bytes // widest, power_of_two_at_least(channels))
    vectors, k = divisor_at_most(ceil_div(channels, lanes), MOST_VECTORS), reduction(taps=kernel)
    axes = {"image": operation.batch, "positions": out, "block": ceil_div(channels, vectors * lanes)}
    axes |= {"vector": vectors, "lane": lanes}

    def locate(image: Expr, position: list[Expr], block: Expr, vector: Expr, lane: Expr) -> list[Expr]:
        return [image, (block * vectors + vector) * lanes + lane, *position]

    def add_up(*index: Expr) -> Expr:
        image, channel, *position = locate(*index)
        at = [
            i * a.stride + t * a.dilation - live(a.before)
            for a, i, t in zip(window, position, k.taps, strict=True)
        ]
        inside = [test for a, i in zip(window, at, strict=True) for test in (i >= 0, i < live(a.size))]
        return defined.over(defined.term([image, channel, *at], [*inside, channel < channels]), k)

    def finish(*index: Expr) -> Expr:
        return defined.y.finish(pooled(*index), locate(*by_name(axes, index)))

    def place(*index: Expr) -> Place:
        return defined.y.memory.place(locate(*index)), [locate(*index)[1] < channels]

    pooled = stage("sums", axes, add_up)
    defined.signature.store("result", axes, finish, defined.y.memory.tensor, place)

    sch = rewrites.start(defined.signature)
    result = loops_of(sch, "result")
    rewrites.parallelize(sch, result.image, *result.positions)
    rewrites.specialize(sch, result.positions[-1], on=hints.INTERIOR)
    rewrites.specialize(sch, result.block)
    sums = rewrites.compute_at(sch, "sums", result.block, local=True)
    sch.reorder(*sums.taps, sums.vector, sums.lane)
    unroll(sch, *(tap for i, tap in enumerate(sums.taps) if math.prod(kernel[i:]) <= MOST_UNROLLED_TAPS))
    for level in (result, sums):
        sch.unroll(level.vector)
        sch.vectorize(level.lane)
    sch.decompose_reduction(sch.get_sblock("sums"), sums.taps[0])
    return defined.signature.finish(sch)

"""Decides whether Winograd's method is accurate enough for every tap of a weight gradient.

Its rounding errors follow the largest pixels of x and dy in each tile, and reach all the taps. A tap may be
off only by a share of its own sum of |x * dy|. That sum runs over all tiles, so one verdict serves the whole
call.

    for piece of the tiles:    tasks
        for strip of as many tiles as there are lanes:
            the sizes of x and of dy, as in `pixel_sizes`
            noise[tile] += the largest of x * the largest of dy
            own[tap, tile] += the sum over its outputs of dy[output] * x[output + tap]
    is_safe = for each tap, all the noise <= LIMIT * all of its own, over a tile's outputs
"""

import math
from collections.abc import Sequence

from tvm import te, tirx
from tvm.tirx import PrimFunc

from convsmith.ops.signature import WORKSPACE
from convsmith.ops.stages import Expr, live, opaque, reduction, stage, total, unravel, where
from convsmith.ops.weight_gradient import WeightGradient, live_batch
from convsmith.schedules.algorithm import Job
from convsmith.schedules.loops import loops_of
from convsmith.schedules.sizes import ceil_div

from . import rewrites
from .pixel_sizes import PixelSizes, Read
from .winograd_guard import reduce_in_lanes
from .winograd_tiles import Tiling

LIMIT = 32.0
GAIN = (
    2.0**20
)  # so that a size overflows before a transform does, and two of them underflow after their pixels
PIECES = 64
VERDICT = "is_safe"


def gradient_guard(job: Job, tiling: Tiling) -> PrimFunc:
    """A function of the gradient's operands that leaves 1 or 0 in the workspace, as the tensor `VERDICT`."""
    gradient, lanes = WeightGradient(job.problem), job.target.lanes
    shape, grid = gradient.geometry, [live_batch(job.problem) or 1, *(reach.live for reach in tiling.reaches)]
    each = ceil_div(math.prod(grid), lanes * PIECES)
    tasks = (shape.groups, PIECES, each)

    def first_tile(task: Sequence[Expr]) -> Expr:
        return (task[1] * live(each) + task[2]) * lanes

    def reader(is_x: bool) -> Read:
        operand, channels = (gradient.x, shape.inputs) if is_x else (gradient.dy, shape.outputs)

        def read(task: Sequence[Expr], item: Expr, pixel: Sequence[Expr], channel: Expr) -> Expr:
            image, *tile = unravel(first_tile(task) + item, grid)
            position = (tiling.inputs if is_x else tiling.outputs)(tile, pixel)
            inside = [image < live(grid[0]), *operand.holds(position)]
            return where(inside, operand.at(image, task[0] * channels + channel, position).astype("float32"))

        return read

    stages = (
        PixelSizes("x_sizes", tiling.patch, shape.inputs, lanes),
        PixelSizes("dy_sizes", tiling.out, shape.outputs, lanes),
    )
    x, dy = (
        sizes.define(tasks, lanes, reader(sizes is stages[0]), lambda *_: GAIN, lambda *_: [])
        for sizes in stages
    )
    by_tile, over = {"tasks": tasks, "item": lanes}, reduction(pixels=tiling.patch, outputs=tiling.out)
    x_most = stage("x_most", by_tile, lambda task, item: te.max(x(*task, 0, *over.pixels, item), over.pixels))
    dy_most = stage(
        "dy_most", by_tile, lambda task, item: te.max(dy(*task, 0, *over.outputs, item), over.outputs)
    )

    def surplus(task: list[Expr], taps: list[Expr], item: Expr) -> Expr:
        _, pixel, _ = tiling.window(over.outputs, taps)
        own = dy(*task, 0, *over.outputs, item) * x(*task, 0, *map(opaque, pixel), item)
        return total(own - x_most(*task, item) * dy_most(*task, item) * (1 / LIMIT), over.outputs)

    k = reduction(step=each, piece=PIECES, item=lanes, group=shape.groups, taps=shape.kernel)
    by_tap = {"taps": shape.kernel, "item": lanes}
    of_strip = stage("strip_surplus", {"tasks": tasks} | by_tap, surplus)
    of_piece = stage(
        "piece_surplus",
        {"tasks": tasks[:-1]} | by_tap,
        lambda task, taps, item: total(of_strip(*task, k.step, *taps, item), [k.step]),
    )
    whole = stage(
        "surplus",
        {"group": shape.groups, "taps": shape.kernel},
        lambda group, taps: total(of_piece(group, k.piece, *taps, k.item), [k.piece, k.item]),
    )
    left = whole(k.group, *k.taps)  # an infinite one would hide an overflow
    is_enough = tirx.Select(left >= 0.0, tirx.Select(left < math.inf, 1, 0), 0)
    gradient.run.output(
        stage(VERDICT, {"one": 1}, lambda _: te.min(is_enough, [k.group, *k.taps])), WORKSPACE
    )

    sch = rewrites.start(gradient.run)
    piece = loops_of(sch, "piece_surplus")
    sch.reorder(piece.step, *piece.taps, piece.item)
    rewrites.parallelize(sch, *piece.tasks)
    strip = rewrites.compute_at(sch, "strip_surplus", piece.step, local=True)
    reduce_in_lanes(sch, "strip_surplus", [*strip.outputs, strip.taps[-1]], strip.item)
    for name in ("x_most", "dy_most"):
        most = rewrites.compute_at(sch, name, piece.step, local=True)
        reduce_in_lanes(sch, name, [*most.pixels, *most.outputs], most.item)
    for sizes in stages:
        sizes.schedule(sch, piece.step)
    sch.vectorize(piece.item)
    sch.decompose_reduction(sch.get_sblock("piece_surplus"), piece.step)
    return gradient.run.finish(sch)

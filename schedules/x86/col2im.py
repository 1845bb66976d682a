"""GEMM + col2im, a row at a time.

The product gives each input pixel's share of every tap of the row, and an output then adds up the shares
that land on it. Taps and output channels fill the vectors together, so this suits results with few
channels, such as the data gradient of a first layer.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tvm import te

from convsmith.ops.arithmetic import FLOAT, SHORT_PAIRS, Arithmetic
from convsmith.ops.convolution import Convolution, Element
from convsmith.ops.signature import Expr, opaque, reduce_axes, where
from convsmith.ops.staging import Corner, Piece, stage_pixels
from convsmith.schedules.algorithm import Algorithm, Config, Counts, Job, Knobs, Scheduled
from convsmith.schedules.loops import loops_of, split, unroll
from convsmith.schedules.sizes import ceil_div, power_of_two_at_least, round_up
from convsmith.targets import hints

from . import rewrites, tiles
from .boxes import Boxes, band_counts, inputs_under, relative
from .work import MAX_STAGED_BYTES

MAX_UNROLLED = 256  # taps of a row, times the outputs in one period of a strided gradient


class Col2im(Algorithm):
    name = "col2im"

    def refusal(self, job: Job) -> str | None:
        shape = job.geometry
        if shape.axes[-1].stride > 1:
            return "with a stride, most of the shares would be dropped"
        if shape.kernel[-1] * shape.spacing[-1] > MAX_UNROLLED:
            return "a row of the kernel is too long"
        if _box_bytes(job, band_counts(shape.axes, 1)[-1]) > MAX_STAGED_BYTES:
            return "the shares of one row are too many"
        return super().refusal(job)

    def is_preferred(self, job: Job) -> bool:
        shape = job.geometry
        return shape.kernel[-1] > 1 and 2 * shape.outputs <= job.target.lanes <= 4 * shape.inputs

    def knobs(self, job: Job) -> Knobs:
        return {
            **tiles.tile_knobs(_product(job), _boxes(job, 1).input_sizes[-1]),
            "bands": band_counts(job.geometry.axes, job.machine.threads),
            "unroll": Counts((1, 2, 4)),
        }

    def default(self, job: Job) -> Config:
        counts, threads = band_counts(job.geometry.axes, job.machine.threads), job.machine.threads
        budget = max(job.machine.l2 // 2, 2 * _box_bytes(job, counts[-1]))
        fitting = [n for n in counts if _box_bytes(job, n) <= budget]
        bands = next((n for n in fitting if _boxes(job, n).count % threads == 0), fitting[-1])
        return {
            **tiles.best_tile(_product(job), _boxes(job, bands).input_sizes[-1]),
            "bands": bands,
            "unroll": tiles.usual_unroll(job),
        }

    def conflict(self, job: Job, config: Config) -> str | None:
        if _box_bytes(job, config["bands"]) > 4 * MAX_STAGED_BYTES:
            return "a box is too large"
        return tiles.tile_conflict(job, config)

    def schedule(self, job: Job, config: Config) -> Scheduled:
        shape, tile = job.geometry, tiles.tile_of(_product(job), config)
        conv, rank = Convolution(job.problem, _arithmetic(job)), shape.rank
        _define(conv, _boxes(job, config["bands"]), tile, tiles.lanes_for(job))

        sch = rewrites.start(conv.run, conv.y)
        loops = loops_of(sch, "result")
        tasks, (*rows, column, channel) = loops[: rank + 2], loops[rank + 2 :]
        strip, pixel = split(sch, column, _strip(job))
        vector, lane = split(sch, channel, tiles.lanes_for(job))
        sch.reorder(strip, vector, pixel, lane)
        rewrites.parallelize(sch, *tasks)
        rewrites.specialize(sch, *rows[-1:], strip, vector)
        pixels, lanes, taps = rewrites.compute_at(sch, "gathered", vector, local=True)[-3:]
        sch.reorder(taps, pixels, lanes)
        unroll(sch, taps, pixels)
        sch.vectorize(lanes)
        sch.decompose_reduction(sch.get_sblock("gathered"), taps)
        rewrites.store_tile(sch, shape.layout, pixel, lane)

        source, share = rewrites.compute_at(sch, "shares", [*tasks, *rows][-1])[-2:]
        strip, pixel = split(sch, source, tile.pixels)
        block, vector, lane = split(sch, share, tile.vectors, tile.lanes)
        sch.reorder(block, strip, pixel, vector, lane)
        rewrites.specialize(sch, block, strip)
        pixels, channels, *tap_rows, steps, depth = rewrites.compute_at(sch, "sums", strip, local=True)[
            -rank - 3 :
        ]
        tiles.multiply_tile(sch, "sums", tap_rows, [pixels, channels, steps, depth], tile, config["unroll"])
        rewrites.specialize(sch, *tap_rows, on=hints.ANY)
        unroll(sch, pixel, vector)
        sch.vectorize(lane)
        rewrites.copy_pixels(sch, "staged", tasks[-1], shape.layout, job.target.lanes)

        pack = rewrites.start(conv.pack)
        rewrites.parallelize(pack, *loops_of(pack, "weights")[:2])
        return rewrites.scheduled(conv, sch, pack)


def _arithmetic(job: Job) -> Arithmetic:
    return SHORT_PAIRS if job.geometry.quantized else FLOAT


def _product(job: Job) -> Job:
    """The job as the register tile sees it: its output channels are the shares of a pixel."""
    product = replace(job)
    vars(product)["geometry"] = replace(job.geometry, outputs=job.geometry.outputs * job.geometry.kernel[-1])
    return product


def _strip(job: Job) -> int:
    """Outputs gathered at once: whole periods, and enough of them to hide the latency of the additions."""
    axis = job.geometry.axes[-1]
    return round_up(
        min(8, power_of_two_at_least(axis.out), ceil_div(MAX_UNROLLED, axis.kernel)), axis.spacing
    )


def _boxes(job: Job, bands: int) -> Boxes:
    return Boxes.cut(job.geometry.axes, bands, _strip(job))


def _box_bytes(job: Job, bands: int) -> int:
    shape, sizes = job.geometry, _boxes(job, bands).input_sizes
    return 4 * (math.prod(sizes) * shape.inputs + sizes[-1] * shape.kernel[-1] * shape.outputs)


def _define(conv: Convolution, boxes: Boxes, tile: tiles.Tile, lanes: int) -> None:
    shape, arithmetic, rank = conv.geometry, conv.arithmetic, conv.geometry.rank
    count, sources, width = shape.kernel[-1] * shape.outputs, boxes.input_sizes[-1], tile.channels
    steps, tasks = ceil_div(shape.inputs, arithmetic.depth), (conv.run.batch, *boxes.shape, shape.groups)

    def packed_weight(group: Expr, block: Expr, *index: Expr) -> Expr:
        *rows, step, lane, within = index
        tap, output = (block * width + lane) // shape.outputs, (block * width + lane) % shape.outputs
        return arithmetic.stored_weight(
            conv.weight(group, output, step * arithmetic.depth + within, [*rows, tap])
        )

    layout = (shape.groups, ceil_div(count, width), *shape.kernel[:-1], steps, width, arithmetic.depth)
    weights = conv.packed(te.compute(layout, packed_weight, "weights"))

    def corner(image: Expr, *task: Expr) -> Corner:
        return Corner(image, task[-1] * shape.inputs, boxes.corner(task[:-1]))

    staged = stage_pixels(Piece(tasks, corner, boxes.input_sizes, steps * arithmetic.depth), conv.padded)
    *tap_rows, step, within = reduction = reduce_axes("k", (*shape.kernel[:-1], steps, arithmetic.depth))

    def sums(*index: Expr) -> Expr:
        task, (*rows, source, share) = index[: rank + 2], index[rank + 2 :]
        outputs = boxes.outputs(task[1:-1], [*rows, 0])
        position, is_a_term = inputs_under(shape.axes[:-1], outputs[:-1], tap_rows)
        local = [*relative(position, boxes.corner(task[1:-1])[:-1]), source]
        x = where([*is_a_term, source < sources], staged(task, step * arithmetic.depth + within, local))
        return te.sum(
            arithmetic.product(x, weights(task[-1], share // width, *tap_rows, step, share % width, within)),
            reduction,
        )

    extents: Any = (*tasks, *boxes.sizes[:-1], round_up(sources, tile.pixels), round_up(count, width))
    tile_sums = te.compute(extents, sums, "sums")

    def kept(*index: Expr) -> Expr:
        return where([index[-1] // tile.lanes * tile.lanes < count], tile_sums(*index))

    shares, (tap,) = te.compute(extents, kept, "shares"), reduce_axes("tap", shape.kernel[-1:])

    def gathered(*index: Expr) -> Expr:
        task, (*rows, column, channel) = index[: rank + 2], index[rank + 2 :]
        outputs = boxes.outputs(task[1:-1], [*rows, column])
        (position,), is_a_term = inputs_under(shape.axes[-1:], outputs[-1:], [tap])
        source, share = position - boxes.corner(task[1:-1])[-1], tap * shape.outputs + channel
        return te.sum(
            where([*is_a_term, channel < shape.outputs], shares(*task, *rows, opaque(source), opaque(share))),
            tap,
        )

    def element(image: Expr, *index: Expr) -> Element:
        box, group, channel = index[:rank], index[rank], index[-1]
        position: Sequence[Expr] = boxes.outputs(box, index[rank + 1 : -1])
        return Element(
            image,
            group * shape.outputs + channel,
            position,
            [*boxes.exist(position), channel < shape.outputs],
        )

    result = (*tasks, *boxes.sizes, round_up(shape.outputs, lanes))
    conv.write(result[1:], te.compute(result, gathered, "gathered"), element)

"""Weight gradients with the long sum cut twice.

K is cut into chunks, each a box of one image's outputs, whose x and dy fit the cache. A register tile sums
over a chunk and is added to a partial result. A task does this for one split of the chunks and one set of
channels. The splits are then added in a fixed order, so the result doesn't depend on the thread count.
"""

import abc
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tvm import te
from tvm.s_tir import Schedule

from convsmith.ops.geometry import Geometry
from convsmith.ops.image import Image
from convsmith.ops.signature import Expr, opaque, reduce_axes, unravel, where
from convsmith.ops.staging import Corner, Piece, Reader, stage_pixels
from convsmith.ops.weight_gradient import WeightGradient, gradient_geometry, gradient_images
from convsmith.schedules.algorithm import Algorithm, Config, Function, Job, Knobs, Scheduled
from convsmith.schedules.loops import extent, loops_of, split, unroll
from convsmith.schedules.sizes import ceil_div, power_of_two_at_least, round_up
from convsmith.targets import hints

from . import rewrites
from .bias_gradient import bias_gradient
from .boxes import Boxes, band_counts, relative
from .rewrites import Loop
from .work import MAX_PARTIAL_BYTES, MAX_STAGED_BYTES, split_counts

MAX_SHUFFLE_COPIES = 4


class Channels(Protocol):
    """How channels are dealt to tasks, as sets, and within a set to the lanes of its vectors."""

    @property
    def sets(self) -> tuple[int, ...]:
        """The shape of a set's index."""

    @property
    def extents(self) -> tuple[int, int, int]:
        """A set's vectors, its inputs for each lane, and the lanes."""

    @property
    def spans(self) -> tuple[int, int]:
        """How many channels of x and of dy a set reads."""

    @property
    def shuffles_inputs(self) -> bool:
        """Whether an input is picked by a shuffle, which is cheapest if it is known at build time."""

    def starts(self, which: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
        """A set's first channel of x, its first of dy, and its first input within the group."""

    def factors(self, vector: Expr, input: Expr, lane: Expr) -> tuple[Expr, Expr]:
        """The channels of x and dy that a lane multiplies, counted from the set's first."""

    def owns(self, which: Sequence[Expr], vector: Expr, lane: Expr) -> list[Expr]:
        """Whether this lane, and no other, holds an output channel."""


class Tile(NamedTuple):
    vectors: int
    inputs: int
    tap_rows: int
    taps: int
    pixels: int  # unrolled steps of the sum


@dataclass(frozen=True)
class Plan:
    geometry: Geometry
    channels: Channels
    tile: Tile
    batch: int
    boxes: Boxes
    splits: int
    staged: tuple[str, ...]  # of "x" and "dy"; the others are read in place

    @property
    def kernel(self) -> tuple[int, ...]:
        """Rounded up to whole tiles."""
        return (*self.geometry.kernel[:-1], round_up(self.geometry.kernel[-1], self.tile.taps))

    @property
    def chunks_each(self) -> int:
        return max(ceil_div(self.batch * self.boxes.count, self.splits), 1)

    @property
    def chunk_bytes(self) -> int:
        x, dy = self.channels.spans
        return 4 * (math.prod(self.boxes.input_sizes) * x + math.prod(self.boxes.sizes) * dy)

    @property
    def set_bytes(self) -> int:
        return 4 * math.prod(self.channels.extents) * math.prod(self.kernel)


class SplitKAlgorithm(Algorithm):
    directions = ("backward_weight",)

    @abc.abstractmethod
    def channels_and_tile(self, job: Job, config: Config) -> tuple[Channels, Tile]:
        """What the algorithm's own knobs mean."""

    def plan(self, job: Job, config: Config) -> Plan:
        shape, (channels, tile) = gradient_geometry(job.problem), self.channels_and_tile(job, config)
        boxes = Boxes.cut(shape.axes, config["bands"], tile.pixels)
        return Plan(
            shape,
            channels,
            tile,
            gradient_images(job.problem),
            boxes,
            config["splits"],
            tuple(config["stage"].split("+")),
        )

    def refusal(self, job: Job) -> str | None:
        plan = self.plan(job, self.default(job))
        if plan.chunk_bytes + plan.set_bytes > MAX_STAGED_BYTES:
            return f"one row's windows and sums cover {plan.chunk_bytes + plan.set_bytes >> 20} MiB"
        return self.conflict(job, self.default(job))

    def knobs(self, job: Job) -> Knobs:
        return {
            "bands": band_counts(gradient_geometry(job.problem).axes, 2),
            "splits": split_counts(job),
            "stream": (0, 1) if job.geometry.layout.channels_last else (0,),
            "stage": ("none", "x", "x+dy") if job.geometry.layout.channels_last else ("x+dy",),
        }

    def with_bands(self, job: Job, config: Config, budget: int) -> Config:
        """The largest chunks that fit `budget`, but at least one for each split even in a batch of one."""
        counts = band_counts(gradient_geometry(job.problem).axes, 2)
        plans = {bands: self.plan(job, config | {"bands": bands}) for bands in counts}
        budget = max(budget, 2 * plans[counts[-1]].chunk_bytes)
        fitting = [n for n, plan in plans.items() if plan.chunk_bytes <= budget]
        balanced = (
            n
            for n in fitting
            if (count := plans[n].boxes.count) % config["splits"] == 0 or count > 8 * config["splits"]
        )
        return config | {"bands": next(balanced, fitting[0])}

    def conflict(self, job: Job, config: Config) -> str | None:
        plan = self.plan(job, config)
        partial_bytes = plan.set_bytes * (
            plan.splits * math.prod(plan.channels.sets) if plan.splits > 1 else 1
        )
        if max(partial_bytes, 4 * plan.chunk_bytes) > MAX_PARTIAL_BYTES:
            return "the partial sums or a chunk are too large"
        return None

    def schedule(self, job: Job, config: Config) -> Scheduled:
        gradient, plan = WeightGradient(job.problem), self.plan(job, config)
        columns = min(job.target.lanes, power_of_two_at_least(plan.channels.extents[1] * plan.geometry.taps))
        _define(gradient, plan, columns)

        sch = rewrites.start(gradient.run)
        *sets, vector, column, lane = loops_of(sch, "result")
        strip, column = split(sch, column, columns)
        rewrites.parallelize(sch, *sets, *[vector] * (plan.splits > 1))
        _add_splits(sch, strip)
        if plan.splits == 1:  # a set is finished while it is still in cache
            rewrites.compute_at(sch, "partial", sets[-1])
        hot = _sum_chunks(sch, plan, job.target.lanes)
        if config["stream"] and math.prod(plan.channels.sets) == 1:  # else no task reads in storage order
            _stream_next_chunk(sch, hot, gradient, plan)
        rewrites.specialize(sch, strip)
        rewrites.store_transposed(sch, column, lane)
        return Scheduled({"run": Function(gradient.run, sch), "bias": bias_gradient(job)})


def _define(gradient: WeightGradient, plan: Plan, columns: int) -> None:
    shape, channels, boxes = plan.geometry, plan.channels, plan.boxes
    vectors, inputs, lanes = channels.extents
    chunks, each = plan.batch * boxes.count, plan.chunks_each
    tasks, lead = (plan.splits, *channels.sets, each), len(channels.sets) + 2

    def locate(task: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
        image, *box = unravel(task[0] * each + task[-1], (plan.batch, *boxes.shape))
        return image, box

    def x_corner(*task: Expr) -> Corner:
        image, box = locate(task)
        return Corner(image, channels.starts(task[1:-1])[0], boxes.corner(box))

    def dy_corner(*task: Expr) -> Corner:
        image, box = locate(task)
        return Corner(image, channels.starts(task[1:-1])[1], boxes.outputs(box, [0] * shape.rank))

    x_piece = Piece(tasks, x_corner, boxes.input_sizes, channels.spans[0])
    dy_piece = Piece(tasks, dy_corner, boxes.sizes, channels.spans[1])

    def reader(name: str, piece: Piece, operand: Image) -> Reader:
        def in_place(image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
            borders = operand.holds(position) if name == "x" and shape.is_padded else []
            return where([channel < operand.channels, *borders], operand.at(image, channel, position))

        if name in plan.staged:
            return stage_pixels(piece, functools.partial(gradient.padded, operand), f"staged_{name}")
        return piece.in_place(in_place)

    read_x, read_dy = reader("x", x_piece, gradient.x), reader("dy", dy_piece, gradient.dy)
    within = reduce_axes("position", boxes.sizes)

    def tile_sums(*index: Expr) -> Expr:
        task, (vector, input, *taps, lane) = index[:lead], index[lead:]
        (_, box), (x_channel, dy_channel) = locate(task), channels.factors(vector, input, lane)
        outputs = boxes.outputs(box, within)
        ragged = [
            at < a.out for at, a, size in zip(outputs, shape.axes, boxes.sizes, strict=True) if a.out % size
        ]
        position = relative(gradient.input_position(outputs, taps), boxes.corner(box))
        is_a_term = [task[0] * each + task[-1] < chunks, taps[-1] < shape.kernel[-1], *ragged]
        x = where([*is_a_term, x_channel < channels.spans[0]], read_x(task, x_channel, position))
        return te.sum(
            x * where([*is_a_term, dy_channel < channels.spans[1]], read_dy(task, dy_channel, within)), within
        )

    per_set = (vectors, inputs, *plan.kernel, lanes)
    sums, (chunk,) = te.compute((*tasks, *per_set), tile_sums, "sums"), reduce_axes("chunk", [each])

    def over_chunks(*index: Expr) -> Expr:
        if each == 1:
            return sums(*index[: lead - 1], 0, *index[lead - 1 :])
        return te.sum(sums(*index[: lead - 1], chunk, *index[lead - 1 :]), chunk)

    partial = te.compute((*tasks[:-1], *per_set), over_chunks, "partial")
    count, (split,) = inputs * shape.taps, reduce_axes("split", [plan.splits])

    def total(*index: Expr) -> Expr:
        *which, vector, column, lane = index
        place = map(opaque, (vector, *unravel(column, (inputs, *shape.kernel)), lane))
        return te.sum(where([column < count], partial(split, *which, *place)), split)

    def place(*index: Expr) -> tuple[Sequence[Expr], Sequence[Expr]]:
        *which, vector, column, lane = index
        _, first_output, first_input = channels.starts(which)
        row = first_output + channels.factors(vector, 0, 0)[1] + lane
        at = first_input * shape.taps + column
        return (row, at), [
            *channels.owns(which, vector, lane),
            column < count,
            at < shape.inputs * shape.taps,
        ]

    extents = (*channels.sets, vectors, round_up(count, columns), lanes)
    gradient.write(extents, te.compute(extents, total, "total"), place)


def _add_splits(sch: Schedule, at: Loop) -> None:
    column, lane, split = rewrites.compute_at(sch, "total", at, local=True)[-3:]
    sch.reorder(split, column, lane)
    sch.unroll(column)
    sch.vectorize(lane)
    sch.decompose_reduction(sch.get_sblock("total"), split)


def _sum_chunks(sch: Schedule, plan: Plan, lanes: int) -> Loop:
    """Returns the hot loop."""
    shape, tile = plan.geometry, plan.tile
    loops = loops_of(sch, "partial")
    if plan.chunks_each == 1:  # nothing to add to, so nothing to clear first
        loops += [sch.add_unit_loop(sch.get_sblock("partial"))]
    tasks, (vector, input, *taps, lane, chunk) = loops[: -shape.rank - 4], loops[-shape.rank - 4 :]
    sizes = (tile.vectors, tile.inputs, *(1, tile.tap_rows, tile.taps)[-shape.rank :])
    outer, inner = zip(
        *(split(sch, *pair) for pair in zip((vector, input, *taps), sizes, strict=True)), strict=True
    )
    sch.reorder(chunk, *outer, *inner, lane)
    if plan.splits > 1:
        rewrites.parallelize(sch, *tasks)
    rewrites.specialize(sch, chunk, outer[0], outer[1], outer[-1])

    sums = rewrites.compute_at(sch, "sums", outer[-1], local=True)[-2 * shape.rank - 3 :]
    vectors, inputs, *tap_loops, sum_lane = sums[: -shape.rank]
    *rows, column = sums[-shape.rank :]
    strip, pixel = split(sch, column, tile.pixels)
    sch.reorder(*rows, strip, pixel, tap_loops[-1], *tap_loops[:-1], inputs, vectors, sum_lane)
    unroll(sch, pixel, *tap_loops, inputs, vectors)
    sch.vectorize(sum_lane)
    for stage in (f"staged_{name}" for name in ("x", "dy") if name in plan.staged):
        rewrites.copy_pixels(sch, stage, chunk, shape.layout, lanes)
        rewrites.avoid_set_conflicts(sch, stage, -2)
    sch.decompose_reduction(sch.get_sblock("sums"), [*rows, strip][0])
    sch.annotate(pixel, hints.WAVEFRONT, [shape.axes[-1].stride, shape.axes[-1].dilation])
    rewrites.specialize(sch, *rows[-1:], strip, on=hints.ANY)
    unroll(sch, *inner)
    if plan.channels.shuffles_inputs and extent(sch, outer[1]) <= MAX_SHUFFLE_COPIES:
        sch.unroll(outer[1])
    sch.vectorize(lane)
    if plan.chunks_each > 1:
        sch.decompose_reduction(sch.get_sblock("partial"), chunk)
    return strip


def _stream_next_chunk(sch: Schedule, loop: Loop, gradient: WeightGradient, plan: Plan) -> None:
    axes, batch = plan.geometry.axes, plan.batch
    axis, rows = axes[-2:][0], plan.boxes.sizes[-2:][0]
    planes = sum((plane.span - 1 - plane.before) * axis.size for plane in axes[:-2])
    rewrites.stream(sch, loop, gradient.x, planes + rows * axis.stride + axis.span - 1 - axis.before, batch)
    rewrites.stream(sch, loop, gradient.dy, rows, batch)

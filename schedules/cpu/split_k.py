"""Weight gradients with the long sum cut twice.

K is cut into chunks, each a box of one image's outputs, whose x and dy fit the cache. A register tile sums
over a chunk and is added to a partial result. A task does this for one split of the chunks and one set of
channels. The splits are then added in a fixed order, so the result doesn't depend on the thread count.
"""

import abc
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

from tvm.s_tir import Schedule

from convsmith.core.elements import SUM_BYTES
from convsmith.core.sizes import Dim, is_dynamic
from convsmith.ops.geometry import Geometry
from convsmith.ops.image import Image
from convsmith.ops.signature import Place
from convsmith.ops.stages import Expr, flat, live, opaque, reduction, stage, total, unravel, where
from convsmith.ops.staging import Corner, Piece, Reader, stage_pixels
from convsmith.ops.weight_gradient import WeightGradient, gradient_geometry, gradient_images, live_images
from convsmith.schedules.algorithm import Algorithm, Config, Counts, Features, Job, Knobs, Scheduled
from convsmith.schedules.loops import extent, loops_of, split, unroll
from convsmith.schedules.sizes import ceil_div, ladder, power_of_two_at_least, round_up
from convsmith.targets import hints

from . import rewrites
from .bias_gradient import bias_gradient
from .boxes import MAX_WIDTH, Boxes, band_counts, relative
from .costs import Costs, image_bytes
from .rewrites import Loop
from .work import MAX_PARTIAL_BYTES, MAX_STAGED_BYTES, split_counts

MAX_SHUFFLE_COPIES = 4
FEW_STEPS = 8  # in a shorter sum the stores decide, and they had better run along the rows
PIXELS_AHEAD = 6  # a CPU doesn't itself fetch pieces of pixels that lie a page apart
TINY_IMAGE = 32  # positions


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

    @property
    def lanes_are_inputs(self) -> bool:
        """Whether the lanes hold input channels, so that the roles of inputs and outputs are swapped."""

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
class Chunking:
    geometry: Geometry
    channels: Channels
    tile: Tile
    batch: Dim
    boxes: Boxes
    splits: int
    staged: tuple[str, ...]  # of "x" and "dy"; the others are read in place
    walks_pixels: bool

    @property
    def kernel(self) -> tuple[int, ...]:
        """Rounded up to whole tiles."""
        return (*self.geometry.kernel[:-1], round_up(self.geometry.kernel[-1], self.tile.taps))

    @property
    def chunks_each(self) -> Dim:
        return ceil_div(self.batch * self.boxes.count, self.splits) or 1

    @property
    def steps(self) -> int:
        """The steps of the sum in one chunk."""
        return math.prod(self.boxes.sizes)

    @property
    def stores_tiles(self) -> bool:
        """Whether a register tile holds whole sums, which lie as the result does."""
        is_one_chunk = (
            self.geometry.taps == self.splits == self.chunks_each == 1 and not self.geometry.is_dynamic
        )
        return self.channels.lanes_are_inputs and is_one_chunk

    @property
    def chunk_bytes(self) -> int:
        x, dy = self.channels.spans
        return SUM_BYTES * (math.prod(self.boxes.input_sizes) * x + math.prod(self.boxes.sizes) * dy)

    @property
    def set_bytes(self) -> int:
        return SUM_BYTES * math.prod(self.channels.extents) * math.prod(self.kernel)


class SplitKAlgorithm(Algorithm):
    directions = ("backward_weight",)
    later_knobs: ClassVar[Config] = {"images": 1}

    @abc.abstractmethod
    def channels_and_tile(self, job: Job, config: Config) -> tuple[Channels, Tile]:
        """What the algorithm's own knobs mean."""

    def chunking(self, job: Job, config: Config) -> Chunking:
        shape, (channels, tile) = gradient_geometry(job.problem), self.channels_and_tile(job, config)
        bands = ceil_div(config["bands"] * _joined_images(job), config.get("images", 1))
        boxes = Boxes.cut(shape.axes, bands, tile.pixels, widest := config.get("columns", MAX_WIDTH))
        return Chunking(
            shape,
            channels,
            tile,
            gradient_images(job.problem),
            boxes,
            config["splits"],
            tuple(config["stage"].split("+")),
            widest < MAX_WIDTH,
        )

    def refusal(self, job: Job) -> str | None:
        chunking = self.chunking(job, self.default(job))
        if chunking.chunk_bytes + chunking.set_bytes > MAX_STAGED_BYTES:
            return f"one row's windows and sums cover {chunking.chunk_bytes + chunking.set_bytes >> 20} MiB"
        return self.conflict(job, self.default(job))

    def knobs(self, job: Job) -> Knobs:
        return {
            "bands": _band_counts(job),
            **({"images": Counts(ladder(1, min(n, 64)))} if (n := _joined_images(job)) > 1 else {}),
            "splits": split_counts(job),
            "stream": (0, 1) if job.geometry.layout.channels_last else (0,),
            "stage": ("none", "x", "x+dy") if job.geometry.layout.channels_last else ("x+dy",),
        }

    def with_bands(self, job: Job, config: Config, budget: int, steps: int = 1 << 62) -> Config:
        """Takes the largest chunks within `budget` and `steps`, but one for each split even at batch 1."""
        cuts: list[Config] = [{"bands": count} for count in _band_counts(job)]
        if images := SplitKAlgorithm.knobs(self, job).get("images"):
            cuts = [{"bands": 1, "images": n} for n in images[:0:-1]] + [cut | {"images": 1} for cut in cuts]
        chunkings = [(config | cut, self.chunking(job, config | cut)) for cut in cuts]
        budget, splits = max(budget, 2 * chunkings[-1][1].chunk_bytes), config["splits"]
        steps = max(steps, chunkings[-1][1].steps)
        fitting = [
            (each, cut.boxes.count)
            for each, cut in chunkings
            if cut.chunk_bytes <= budget and cut.steps <= steps
        ]
        return next((each for each, n in fitting if n % splits == 0 or n > 8 * splits), fitting[0][0])

    def conflict(self, job: Job, config: Config) -> str | None:
        chunking = self.chunking(job, config)
        partial_bytes = chunking.set_bytes * (
            chunking.splits * math.prod(chunking.channels.sets) if chunking.splits > 1 else 1
        )
        if max(partial_bytes, 4 * chunking.chunk_bytes) > MAX_PARTIAL_BYTES:
            return "the partial sums or a chunk are too large"
        return None

    def features(self, job: Job, config: Config) -> Features:
        shape, chunking = job.geometry, self.chunking(job, config)
        tile, sets, lanes = chunking.tile, math.prod(chunking.channels.sets), chunking.channels.extents[-1]
        values, steps = tile.inputs * tile.tap_rows * tile.taps, chunking.steps
        accumulators, loads = tile.vectors * values, tile.vectors + values
        chunks, kept = (
            max(chunking.batch, 1) * chunking.boxes.count,
            chunking.chunk_bytes + chunking.set_bytes,
        )
        tiles, read = (
            sets * chunks * chunking.set_bytes / (SUM_BYTES * lanes * accumulators),
            sets * chunks * chunking.chunk_bytes,
        )
        passes = 2 * chunking.splits + chunks * (kept > job.machine.l2)  # over the partial sums
        return Costs(
            cycles=tiles
            * (steps * (max(accumulators / 2, loads / 2, job.target.latency) + loads / 6) + 2 * accumulators),
            near_bytes=steps * tile.vectors * lanes * SUM_BYTES,
            task_bytes=kept,
            l2_traffic=tiles * (steps * (tile.vectors + 1) + 2 * accumulators) * lanes * SUM_BYTES,
            far_traffic=max(read, sum(image_bytes(job))) + sets * chunking.set_bytes * passes,
            copies=read * len({"x", "dy"} & {*chunking.staged}) / 2,
            accumulators=accumulators,
            registers=accumulators + tile.vectors + 1,
            steps=steps,
            tails=1
            - shape.groups * shape.inputs * shape.outputs / (sets * math.prod(chunking.channels.extents)),
            tasks=sets * chunks / chunking.chunks_each,
        ).features(job) | {"pixel_share": 1 / sets}

    def schedule(self, job: Job, config: Config) -> Scheduled:
        gradient, chunking = WeightGradient(job.problem), self.chunking(job, config)
        boxes = chunking.boxes.at_the_call(chunking.tile.pixels, chunking.splits)
        chunking = replace(chunking, batch=live_images(job.problem), boxes=boxes)
        by_rows, count = (
            chunking.channels.lanes_are_inputs,
            chunking.channels.extents[1] * chunking.geometry.taps,
        )
        columns = chunking.geometry.taps if by_rows else min(job.target.lanes, power_of_two_at_least(count))
        _define(gradient, chunking, columns)

        sch = rewrites.start(gradient.run)
        if not chunking.stores_tiles:
            _finish_partial_sums(sch, chunking, columns)
        hot = _sum_chunks(sch, chunking, job.target.lanes)
        if config["stream"] and math.prod(chunking.channels.sets) == 1:  # else no task reads in storage order
            _stream_next_chunk(sch, hot, gradient, chunking)
        return Scheduled({"run": gradient.run.finish(sch), "bias": bias_gradient(job)})


def _joined_images(job: Job) -> int:
    """How many images lie end to end along the one axis. `bands` cuts each, but tiny ones count as one."""
    is_joined = gradient_images(job.problem) < job.problem.batch
    return job.problem.batch if is_joined and math.prod(job.geometry.out) >= TINY_IMAGE else 1


def _band_counts(job: Job) -> Counts:
    *rows, axis = gradient_geometry(job.problem).axes
    return band_counts([*rows, axis._replace(out=axis.out // _joined_images(job))])


def _define(gradient: WeightGradient, chunking: Chunking, columns: int) -> None:
    shape, channels, boxes = chunking.geometry, chunking.channels, chunking.boxes
    vectors, inputs, lanes = channels.extents
    chunks, each = live(chunking.batch * boxes.count), chunking.chunks_each
    tasks = (chunking.splits, *channels.sets, each)

    def locate(task: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
        image, *box = unravel(task[0] * live(each) + task[-1], (chunking.batch, *boxes.shape))
        return image, box

    def x_corner(*task: Expr) -> Corner:
        image, box = locate(task)
        return Corner(image, channels.starts(task[1:-1])[0], boxes.corner(box))

    def dy_corner(*task: Expr) -> Corner:
        image, box = locate(task)
        return Corner(image, channels.starts(task[1:-1])[1], boxes.outputs(box, [0] * shape.rank))

    def x_wanted(task: Sequence[Expr], at: Sequence[Expr]) -> list[Expr]:
        return boxes.reads(locate(task)[1], at, 1)

    def dy_wanted(task: Sequence[Expr], at: Sequence[Expr]) -> list[Expr]:
        return boxes.exist(locate(task)[1], at) if shape.is_dynamic else []

    x_piece = Piece(tasks, x_corner, boxes.input_sizes, channels.spans[0], x_wanted)
    dy_piece = Piece(tasks, dy_corner, boxes.sizes, channels.spans[1], dy_wanted)

    def reader(name: str, piece: Piece, operand: Image) -> Reader:
        def in_place(image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
            borders = operand.holds(position) if name == "x" and shape.is_padded else []
            return where(
                [channel < operand.channels, *borders], operand.at(image, channel, position).astype("float32")
            )

        if name in chunking.staged:
            return stage_pixels(piece, functools.partial(gradient.widened, operand), f"staged_{name}")
        return piece.in_place(in_place)

    read_x, read_dy = reader("x", x_piece, gradient.x), reader("dy", dy_piece, gradient.dy)
    within = list(reduction(rows=boxes.sizes[:-1], column=boxes.sizes[-1]))

    def tile_sums(task: list[Expr], vector: Expr, input: Expr, taps: list[Expr], lane: Expr) -> Expr:
        (_, box), (x_channel, dy_channel) = locate(task), channels.factors(vector, input, lane)
        outputs = boxes.outputs(box, within)
        position = relative(gradient.input_position(outputs, taps), boxes.corner(box))
        is_a_term = [
            task[0] * live(each) + task[-1] < chunks,
            taps[-1] < shape.kernel[-1],
            *boxes.exist(box, within),
        ]
        x = where([*is_a_term, x_channel < channels.spans[0]], read_x(task, x_channel, position))
        return total(
            x * where([*is_a_term, dy_channel < channels.spans[1]], read_dy(task, dy_channel, within)), within
        )

    per_set = {"vector": vectors, "input": inputs, "taps": chunking.kernel, "lane": lanes}
    accumulators, (chunk,) = (
        stage("accumulators", {"tasks": tasks, **per_set}, tile_sums),
        reduction(chunk=each),
    )

    def over_chunks(task: list[Expr], *place: Expr) -> Expr:
        return (
            accumulators(*task, 0, *flat(*place))
            if each == 1
            else total(accumulators(*task, chunk, *flat(*place)), [chunk])
        )

    def place(which: list[Expr], vector: Expr, column: Expr, lane: Expr) -> Place:
        (_, first_output, first_input), owns = channels.starts(which), channels.owns(which, vector, lane)
        if channels.lanes_are_inputs:
            row, input = first_output + column // shape.taps, first_input + vector * lanes + lane
            return (row, input * shape.taps + column % shape.taps), [
                *owns,
                row < (which[0] + 1) * shape.outputs,
            ]
        row, at = first_output + channels.factors(vector, 0, 0)[1] + lane, first_input * shape.taps + column
        return (row, at), [*owns, column < inputs * shape.taps, at < shape.inputs * shape.taps]

    if chunking.stores_tiles:
        gradient.write(
            {"tasks": tasks[:-1], **per_set},
            lambda *index: accumulators(*index[: len(tasks) - 1], 0, *index[len(tasks) - 1 :]),
            lambda task, vector, output, _, lane: place(task[1:], vector, output, lane),
        )
        return
    partial = stage("partial", {"tasks": tasks[:-1], **per_set}, over_chunks)
    count, (split,) = inputs * shape.taps, reduction(split=chunking.splits)

    def over_splits(which: list[Expr], vector: Expr, column: Expr, lane: Expr) -> Expr:
        place = map(opaque, (vector, *unravel(column, (inputs, *shape.kernel)), lane))
        return total(where([column < count], partial(split, *which, *place)), [split])

    axes = {"sets": channels.sets, "vector": vectors, "column": round_up(count, columns), "lane": lanes}
    gradient.write(axes, stage("total", axes, over_splits), place)


def _finish_partial_sums(sch: Schedule, chunking: Chunking, columns: int) -> None:
    result = loops_of(sch, "result")
    strip, column = split(sch, result.column, columns)
    outer, inner = (strip, result.vector) if chunking.channels.lanes_are_inputs else (result.vector, strip)
    sch.reorder(outer, inner, column, result.lane)
    rewrites.parallelize(sch, *result.sets, *[outer] * (chunking.splits > 1))
    _add_splits(sch, inner)
    if chunking.splits == 1:  # a set is finished while it is still in cache
        rewrites.compute_at(sch, "partial", result.sets[-1])
    rewrites.specialize(sch, inner)
    rewrites.store_transposed(sch, column, result.lane)


def _add_splits(sch: Schedule, at: Loop) -> None:
    whole = rewrites.compute_at(sch, "total", at, local=True)
    sch.reorder(whole.split, whole.column, whole.lane)
    sch.unroll(whole.column)
    sch.vectorize(whole.lane)
    sch.decompose_reduction(sch.get_sblock("total"), whole.split)


def _sum_chunks(sch: Schedule, chunking: Chunking, lanes: int) -> Loop:
    """Returns the hot loop."""
    name = "result" if chunking.stores_tiles else "partial"
    shape, tile, partial = chunking.geometry, chunking.tile, loops_of(sch, name)
    # With one chunk there is nothing to add to, so nothing to clear first.
    chunk = partial.chunk if chunking.chunks_each != 1 else sch.add_unit_loop(sch.get_sblock(name))
    vectors, vector = split(sch, partial.vector, tile.vectors)
    inputs, input = split(sch, partial.input, tile.inputs)
    sizes = (1, tile.tap_rows, tile.taps)[-shape.rank :]
    tap_tiles, taps = zip(*(split(sch, *pair) for pair in zip(partial.taps, sizes, strict=True)), strict=True)
    within = (input, vector) if chunking.stores_tiles else (vector, input)  # as they lie in memory
    outer = (inputs, vectors) if chunking.stores_tiles and chunking.steps < FEW_STEPS else (vectors, inputs)
    # A chunk of a few pixels takes one row of x at a time, and so walks its channels in memory order.
    rows = shape.rank - 1 if chunking.walks_pixels else 0
    sch.reorder(chunk, *tap_tiles[:rows], *outer, *tap_tiles[rows:], *within, *taps, partial.lane)
    if chunking.splits > 1 or chunking.stores_tiles:
        rewrites.parallelize(sch, *partial.tasks)
    if chunking.stores_tiles:
        rewrites.share_finer(sch, *outer)
    rewrites.specialize(sch, chunk, vectors, inputs, tap_tiles[-1])
    rewrites.specialize(sch, *tap_tiles[:rows][-1:], on=hints.ANY)

    accumulators = rewrites.compute_at(sch, "accumulators", tap_tiles[-1], local=True)
    strip, pixel = split(sch, accumulators.column, tile.pixels)
    *tap_rows, tap = accumulators.taps
    sch.reorder(
        *accumulators.rows,
        strip,
        pixel,
        tap,
        *tap_rows,
        accumulators.input,
        accumulators.vector,
        accumulators.lane,
    )
    unroll(sch, pixel, *accumulators.taps, accumulators.input, accumulators.vector)
    sch.vectorize(accumulators.lane)
    for name, channels in (("x", shape.inputs), ("dy", shape.outputs)):
        if name in chunking.staged:
            column = rewrites.copy_pixels(sch, f"staged_{name}", chunk, shape.layout, lanes)
            rewrites.avoid_set_conflicts(sch, f"staged_{name}", -2)
            if shape.layout.channels_last and math.prod(chunking.channels.sets) > 1:
                rewrites.prefetch(
                    sch, column, name, PIXELS_AHEAD * shape.groups * channels * shape.element.bytes
                )
    sch.decompose_reduction(sch.get_sblock("accumulators"), [*accumulators.rows, strip][0])
    sch.annotate(pixel, hints.WAVEFRONT, [shape.axes[-1].stride, shape.axes[-1].dilation])
    rewrites.specialize(sch, *accumulators.rows[-1:], strip, on=hints.ANY)
    unroll(sch, vector, input, *taps)
    if chunking.channels.shuffles_inputs and extent(sch, inputs) <= MAX_SHUFFLE_COPIES:
        sch.unroll(inputs)
    sch.vectorize(partial.lane)
    zeros = chunking.chunks_each != 1 and sch.decompose_reduction(sch.get_sblock("partial"), chunk)
    if chunking.splits > 1 and zeros and not chunking.walks_pixels:
        # Threads that share a split each read all of one operand, so that had better be the smaller.
        count, width, each = chunking.channels.extents
        cut = vectors if count * each > width and extent(sch, vectors) > 1 else inputs
        rewrites.share_finer(sch, cut, rewrites.twin_of(sch, cut, zeros))
    return strip


def _stream_next_chunk(sch: Schedule, loop: Loop, gradient: WeightGradient, chunking: Chunking) -> None:
    """The turns of boxes and splits that reach past the end count too, or the prefetches would lag."""
    axes, boxes = chunking.geometry.axes, chunking.boxes
    axis, rows = axes[-2:][0], boxes.sizes[-2:][0]
    if is_dynamic(chunking.chunks_each, boxes.count):
        return
    images = chunking.splits * chunking.chunks_each / boxes.count
    if len(axes) == chunking.batch == 1:
        images *= boxes.count * rows / axis.out
    planes = sum((plane.span - 1 - plane.before) * axis.size for plane in axes[:-2])
    rewrites.stream(sch, loop, gradient.x, planes + rows * axis.stride + axis.span - 1 - axis.before, images)
    rewrites.stream(sch, loop, gradient.dy, rows, images)

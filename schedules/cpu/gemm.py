"""Convolution as a matrix product, pixels by output channels, with register tiles and packed weights.

The algorithms built on this differ only in where a pixel's window is read from.

    for image, band, group, part of the channels:    tasks
        copy the band's input, if the algorithm does
        for phase, block of channels, strip:         or strip first; these are tasks too
            for tap, input channel:
                accumulators[pixels, vectors] += x[pixel] * w[vector]    in registers
            apply the epilogue, and store the tile
"""

import abc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tvm import tirx
from tvm.s_tir import Schedule

from convsmith.core.elements import SUM_BYTES
from convsmith.ops.arithmetic import Arithmetic
from convsmith.ops.convolution import Convolution, Element
from convsmith.ops.panels import pack_panels
from convsmith.ops.stages import Expr, live, opaque, reduction, stage, total, unravel, where
from convsmith.ops.staging import Corner, Piece, Reader
from convsmith.schedules.algorithm import Algorithm, Config, Counts, Features, Job, Knobs, Scheduled
from convsmith.schedules.loops import loops_of, repeat_for_weight_passes, split
from convsmith.schedules.sizes import ceil_div, divisor_at_most, ladder, pieces
from convsmith.targets import hints

from . import rewrites, tiles
from .bands import Bands, Reach
from .boxes import relative
from .costs import Costs, image_bytes, waste
from .dynamic_bands import Patches, Runs
from .rewrites import Loop
from .work import (
    HALVES,
    MAX_STAGED_BYTES,
    channel_blocks,
    for_the_batch,
    image_conflict,
    image_knobs,
    images_for,
    split_channels,
    split_work,
    work_knobs,
)

CORRECTED_TOGETHER = 2  # unrolled steps, to a multiple of which a list of corrections is filled with zeros


class Term(NamedTuple):
    """One factor of the sums, in a task: which output, and which of its window's inputs."""

    task: Sequence[Expr]  # (image, *band, group)
    item: Expr
    taps: Sequence[Expr]
    channel: Expr
    position: Sequence[Expr]


Window = Callable[[Term], Expr]


@dataclass(frozen=True)
class Product:
    """How the matrix product is cut into tasks and register tiles."""

    conv: Convolution
    bands: Bands
    tile: tiles.Tile
    merged: bool  # whether a row of taps and their channels form one run of the reduction
    by_input: Sequence[int] = ()  # the axes along which the sum runs over the inputs, and not over the taps

    @property
    def tasks(self) -> tuple[Expr, ...]:
        return (*self.bands.tasks(self.conv.run.batch), self.conv.geometry.groups)

    def image(self, task: Sequence[Expr], item: Expr) -> Expr:
        return self.bands.image(task[0], self.bands.member(item), self.conv.run.batch)

    @property
    def taps(self) -> tuple[int, ...]:
        """The extents of the taps that have loops of their own in the sum."""
        return self.conv.geometry.kernel[: -1 if self.merged else None]

    @property
    def steps(self) -> int:
        shape = self.conv.geometry
        return ceil_div(shape.inputs * (shape.kernel[-1] if self.merged else 1), self.conv.arithmetic.depth)

    @property
    def skipped_axes(self) -> list[int]:
        """The axes along which a tile's pixels meet the padding at the same taps, which are skipped."""
        level = [
            i
            for i, axis in enumerate(self.conv.geometry.axes[: len(self.taps)])
            if tiles.can_skip_padding(axis, self.conv.arithmetic) and self.bands.is_level(i, self.tile.pixels)
        ]
        return level[:1] if self.conv.arithmetic.keeps_zero_point else level

    def taps_of(
        self, terms: Sequence[Expr], outputs: Sequence[tuple[Expr, Expr]]
    ) -> tuple[list[Expr], list[Expr]]:
        """Returns the taps of a term of the sum, and when they exist. An output is a period and a phase."""
        taps, exist = list(terms), []
        for i in self.by_input:
            axis, (period, phase) = self.conv.geometry.axes[i], outputs[i]
            point = (terms[i] - period * axis.stride) * axis.spacing + axis.before - phase
            taps[i] = opaque(point // axis.dilation)
            exist += [point >= 0, point < axis.span, point % axis.dilation < 1]
        return taps, exist

    def taps_and_channel(self, taps: Sequence[Expr], step: Expr, depth: Expr) -> tuple[Sequence[Expr], Expr]:
        run, inputs = step * self.conv.arithmetic.depth + depth, self.conv.geometry.inputs
        return ((*taps, run // inputs), run % inputs) if self.merged else (taps, run)

    def read_input(
        self, image: Expr, group: Expr, channel: Expr, position: Sequence[Expr], *also: Expr
    ) -> Expr:
        """An element of x, or padding."""
        shape = self.conv.geometry
        padded = [i for i, axis in enumerate(shape.axes) if axis.is_padded]
        conditions = [*also, channel < shape.inputs, *self.conv.x.holds(position, padded)]
        return self.conv.input(image, group * shape.inputs + channel, position, conditions)

    def in_place(self, term: Term) -> Expr:
        """The window that reads x itself."""
        (_, *band, group), image = term.task, self.image(term.task, term.item)
        return self.read_input(image, group, term.channel, term.position, *self.bands.exists(band, term.item))

    def staged(self, copy: Callable[..., Reader], channels: int) -> Window:
        """The window that reads a padded copy of the band's input."""
        conv, inputs = self.conv, self.conv.geometry.inputs
        reader = stage_band(conv, self.bands, copy, channels, inputs)

        def window(term: Term) -> Expr:
            local = relative(term.position, self.bands.corner(term.task[1:-1]))
            local = [term.taps[i] if self.bands.reaches[i].gap > 1 else at for i, at in enumerate(local)]
            member = [self.bands.member(term.item)] * (self.bands.images > 1)
            return reader(term.task, term.channel, [*member, *local])

        return window


def stage_band(
    conv: Convolution, bands: Bands, copy: Callable[..., Reader], channels: int, inputs: int
) -> Reader:
    """Define the copy of each band's input, `channels` of them from each group of `inputs`.

    If a band has several images, a position begins with which of them it is in.
    """
    members = [bands.images] * (bands.images > 1)

    def source(image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
        if members:
            image, position = bands.image(image, position[0], conv.run.batch), position[1:]
        beyond = [channel < conv.x.channels] * (channels > inputs)
        return conv.input(image, channel, position, conv.x.holds(position) + beyond)

    def corner(image: Expr, *task: Expr) -> Corner:
        return Corner(image, task[-1] * inputs, [*[0] * len(members), *bands.corner(task[:-1])])

    tasks, sizes = (*bands.tasks(conv.run.batch), conv.geometry.groups), [*members, *bands.input_sizes]
    gaps = [*[1] * len(members), *(reach.gap for reach in bands.reaches)]
    return copy(
        Piece(tasks, corner, sizes, channels, lambda task, at: bands.reads(task[1:-1], at), gaps), source
    )


def can_read_in_place(job: Job) -> bool:
    """Whether x is already what the dot-product instruction takes, with no padding to supply."""
    shape, kind = job.geometry, tiles.dense_arithmetic(job)
    is_plain = shape.layout.channels_last and not (shape.is_padded or job.has_load_formula)
    return is_plain and kind.x == job.problem.dtype and shape.inputs % kind.depth == 0


class GemmAlgorithm(Algorithm):
    skips_unused_taps = True  # with code for each case, which only pays if no borders multiply the cases
    spans_images = False
    later_knobs: ClassVar[Config] = {"images": 1}

    @abc.abstractmethod
    def window(self, product: Product, job: Job) -> Window:
        """Define any stage that the sums read, and say how they read it."""

    def place_stages(self, sch: Schedule, task: Loop, product: Product, job: Job) -> None:
        """Schedule what `window` defined."""

    def copies_input(self, job: Job) -> bool:
        return True

    def flat_axes(self, job: Job) -> int:
        return job.geometry.rank

    def merges_rows(self, job: Job) -> bool:
        return False

    def axes_by_input(self, job: Job) -> list[int]:
        return []

    def keeps_tiles_in_rows(self, job: Job) -> bool:
        """Where the length of a row comes with the call, so would the distances between a tile's pixels."""
        return job.geometry.is_dynamic

    def arithmetic(self, job: Job) -> Arithmetic:
        shape = job.geometry
        return tiles.dense_arithmetic(job, shape.inputs * (shape.kernel[-1] if self.merges_rows(job) else 1))

    def band_bytes(self, job: Job, bands: Bands) -> int:
        """What one task reads over and over, for each block of output channels."""
        pixels = bands.images * math.prod(bands.input_sizes)
        return pixels * job.geometry.inputs * self.arithmetic(job).x_bytes

    def refusal(self, job: Job) -> str | None:
        if (needed := self.band_bytes(job, self._bands(job, 1 << 62, tiles.MAX_PIXELS))) > MAX_STAGED_BYTES:
            return f"the windows of one register tile cover {needed >> 20} MiB"
        return super().refusal(job)

    def knobs(self, job: Job) -> Knobs:
        items = self._bands(job, 1, 1).total
        images = image_knobs(job, math.prod(job.geometry.out)) if self.spans_images else {}
        return {
            **tiles.tile_knobs(job, items * max(images.get("images", [1]))),
            **work_knobs(items, ceil_div(job.geometry.outputs, job.target.lanes)),
            **images,
            "order": ("blocks", "tiles"),  # the outer loop of a task
            "unroll": Counts((1, 2, 4)),
            "prefetch": tiles.PREFETCH_DISTANCES,
        }

    def default(self, job: Job) -> Config:
        shape, whole, l2 = job.geometry, self._bands(job, 1, 1), job.machine.l2
        row = whole.grid[-1] if self.has_ragged_rows(job) else 0
        tile = tiles.best_tile(job, whole.total, row)
        weight_bytes = shape.inputs * shape.outputs * shape.taps * self.arithmetic(job).x_bytes
        # Weights that don't stay in L2 are fetched again for each band, so then bands are as large as fits.
        budget = l2 // 2 if weight_bytes > l2 // 2 else l2 // 8
        smallest = self.band_bytes(job, self._bands(job, whole.total, tile["pixels"]))
        fitting = next(
            count
            for count in [*ladder(1, whole.total), whole.total]
            if self.band_bytes(job, self._bands(job, count, tile["pixels"])) <= max(budget, 2 * smallest)
        )
        weights_dominate = weight_bytes > self.band_bytes(job, whole)
        work = for_the_batch(job, split_work(job, whole, fitting, weights_dominate, row))
        if "images" in self.knobs(job):
            images = images_for(job, math.prod(whole.grid), self.band_bytes(job, whole), weight_bytes)
            if images > 1:
                work = split_channels(job, self._bands(job, 1, 1, images), row=1)
            work["images"] = images
        if self.keeps_tiles_in_rows(job):
            work |= tiles.best_tile(job, whole.grid[-1], parts=work["parts"])
        return {
            **work,
            "order": "tiles" if weight_bytes <= job.machine.l1 // 2 else "blocks",
            "unroll": tiles.usual_unroll(job),
            "prefetch": tiles.PREFETCH_DISTANCES[-1] if weight_bytes > l2 else 0,
        }

    def has_ragged_rows(self, job: Job) -> bool:
        """Whether the pixels of a tile that crosses a row's end are unevenly spaced in what is read."""
        return self.flat_axes(job) > 1

    def conflict(self, job: Job, config: Config) -> str | None:
        needed = self.band_bytes(job, self._bands_of(job, config))
        if needed > 2 * MAX_STAGED_BYTES:
            return f"a band reads {needed >> 20} MiB"
        return image_conflict(config) or tiles.tile_conflict(job, config)

    def features(self, job: Job, config: Config) -> Features:
        shape, bands, tile = job.geometry, self._bands_of(job, config), tiles.tile_of(job, config)
        parts, blocks = channel_blocks(shape.outputs, tile.channels, config["parts"])
        planes = math.prod(bands.tasks(job.problem.batch or 1)[:-1]) * shape.groups
        steps, strips = (
            ceil_div(shape.inputs * shape.taps, self.arithmetic(job).depth),
            bands.length // tile.pixels,
        )
        row = 1 if bands.images > 1 else bands.grid[-1] * self.has_ragged_rows(job)
        cuts = pieces(bands.total, bands.length)
        cycles = sum(count * tiles.step_cycles(job, config, items, row) for count, items in cuts)
        band, block, (x, y) = self.band_bytes(job, bands), steps * tile.channels * SUM_BYTES, image_bytes(job)
        if config["order"] == "blocks":
            outer, near, kept, streamed = blocks, block, band + block, band * blocks
        else:
            outer, near, kept, streamed = strips, band // strips, blocks * block, blocks * block * strips
        count, l2 = planes * bands.shape[-1] * parts, job.machine.l2
        missed = streamed if kept > l2 else blocks * block * (shape.groups * blocks * block + band > l2)
        tasks = planes * parts * max(bands.total / bands.length, 1)
        return Costs(
            cycles=planes * cycles * (steps + 2 * math.prod(shape.phases)),
            near_bytes=near,
            task_bytes=kept,
            l2_traffic=count * (streamed + (near > job.machine.l1) * near * blocks * strips),
            far_traffic=x * parts + y + count * missed,
            copies=count * band * self.copies_input(job),
            accumulators=tile.pixels * tile.vectors,
            registers=tiles.registers(job, config),
            steps=steps / math.prod(shape.phases),
            tails=waste((bands.total, tile.pixels), (shape.outputs, tile.channels)),
            tasks=tasks * outer,
        ).features(job)

    def schedule(self, job: Job, config: Config) -> Scheduled:
        conv, tile = job.convolution(self.arithmetic(job)), tiles.tile_of(job, config)
        kind = Patches if self.keeps_tiles_in_rows(job) else Runs
        bands = kind.like(self._bands_of(job, config), tile.pixels, HALVES)
        product = Product(conv, bands, tile, self.merges_rows(job), self.axes_by_input(job))
        parts, blocks = channel_blocks(job.geometry.outputs, tile.channels, config["parts"])
        _define(product, self.window(product, job), parts * blocks)

        sch = rewrites.start(conv.run, conv.y)
        result = loops_of(sch, "result")
        strip, pixel = split(sch, result.item, tile.pixels)
        part, block, vector, lane = split(sch, result.channel, blocks, tile.vectors, tile.lanes)
        outer, inner = (block, strip) if config["order"] == "blocks" else (strip, block)
        sch.reorder(part, result.phase, outer, inner, vector, pixel, lane)
        rewrites.parallelize(
            sch, *result.tasks, part, *(() if self.copies_input(job) else (result.phase, outer))
        )
        rewrites.share_finer(sch, *((result.phase, outer) if self.copies_input(job) else ()), inner)
        rewrites.specialize(sch, outer, inner)

        accumulators = rewrites.compute_at(sch, "accumulators", inner, local=True)
        if self.copies_input(job):
            self.place_stages(sch, part, product, job)
        hot = tiles.multiply_tile(
            sch,
            "accumulators",
            accumulators,
            [accumulators.summand, *accumulators.taps],
            tile,
            CORRECTED_TOGETHER if conv.arithmetic.has_small_pairs else config["unroll"],
        )
        if conv.arithmetic.has_small_pairs:
            sch.unroll(accumulators.summand)
            sch.annotate(accumulators.depth, hints.SMALL_PAIRS, 1)
            rewrites.skip_idle_iterations(sch, hot)
        else:
            repeat_for_weight_passes(sch, accumulators.summand, conv.arithmetic)
        rewrites.prefetch(sch, hot, "weights", config["prefetch"])
        if tiles.streams_weights(job, config) and outer is block and product.bands.length > tile.pixels:
            size = tile.channels * math.prod(product.taps) * product.steps * SUM_BYTES
            passes = bands.tasks(job.problem.batch)
            rewrites.stream_weights(sch, hot, size, job.geometry.groups * parts * blocks, passes)
        if (job.geometry.is_spread or job.folds_phases or product.skipped_axes) and self.skips_unused_taps:
            rewrites.specialize(sch, *accumulators.taps, on=hints.ANY)
        rewrites.prefetch_epilogue(sch, inner, conv.y, tile.pixels)
        sch.unroll(vector)
        rewrites.store_tile(sch, job.geometry.out_layout, pixel, lane, neighbours=not job.geometry.is_spread)
        return rewrites.scheduled(conv, sch, _schedule_pack(conv, tile))

    def _bands(self, job: Job, wanted: int, pixels: int, images: int = 1) -> Bands:
        axes, flat = job.geometry.axes, self.flat_axes(job)
        thin = len(axes) - flat if images == 1 else 0
        reaches = [*map(Reach.of_taps, axes[:thin]), *map(Reach.of, axes[thin:])]
        return Bands.cut(reaches, flat, wanted, pixels, images)

    def _bands_of(self, job: Job, config: Config) -> Bands:
        return self._bands(job, config["bands"], config["pixels"], config.get("images", 1))


def _define(product: Product, window: Window, blocks: int) -> None:
    """The stages "weights", "accumulators" and "result".

    Over a spread-out input, the outputs fall into phases, each a dense problem with some of the taps.
    """
    conv, bands, width = product.conv, product.bands, product.tile.channels
    shape, arithmetic = conv.geometry, conv.arithmetic

    def weight(group: Expr, block: Expr, taps: list[Expr], step: Expr, channel: Expr, depth: Expr) -> Expr:
        window, input = product.taps_and_channel(taps, step, depth)
        return conv.weight(group, block * width + channel, input, window)

    weights, corrections = pack_panels(conv, weight, blocks, product.taps, product.steps, width)
    for axis in product.skipped_axes:
        conv.skip_padding(axis)
    terms = [
        axis.size if i in product.by_input else n
        for i, (axis, n) in enumerate(zip(shape.axes, product.taps, strict=False))
    ]
    k = reduction(summand=arithmetic.passes, taps=terms, step=product.steps, depth=arithmetic.depth)

    def accumulators(task: list[Expr], phase: Expr, item: Expr, channel: Expr) -> Expr:
        (_, *band, group), block = task, channel // width
        outputs = list(zip(bands.coordinates(band, item), unravel(phase, shape.phases), strict=True))
        own_taps, is_a_tap = product.taps_of(k.taps, outputs)

        def factor(step: Expr) -> Expr:
            (taps, input), position, on_an_input = (
                product.taps_and_channel(own_taps, step, k.depth),
                [],
                is_a_tap[:],
            )
            for axis, (at, shift), tap in zip(shape.axes, outputs, taps, strict=True):
                point = shift + tap * axis.dilation - axis.before
                position.append(at * axis.stride + point // axis.spacing)
                on_an_input += [point % axis.spacing < 1] * (axis.spacing > 1)
            on_an_input += conv.x.holds(position, product.skipped_axes)
            on_an_input += bands.exists(band, item) if shape.is_dynamic else []
            return where(
                on_an_input,
                conv.where_weighted(window(Term(task, item, taps, input, position)), channel, taps),
            )

        x = factor(k.step)
        if corrections:
            listed = tirx.min(opaque(corrections.steps(group, block, *k.taps, k.step)), product.steps - 1)
            count = opaque(corrections.counts(group, block, *k.taps)) + (1 - k.summand) * product.steps
            together = divisor_at_most(product.steps, CORRECTED_TOGETHER)
            is_due = k.step // together * together < count
            x = where([is_due], where([k.summand < 1], x, factor(listed)))
        w = weights(k.summand, group, block, own_taps, k.step, channel % width, k.depth)
        return total(arithmetic.product(x, where(is_a_tap, w)), k)

    def element(task: list[Expr], phase: Expr, item: Expr, channel: Expr) -> Element:
        (_, *band, group), image = task, product.image(task, item)
        position, conditions = [], [*bands.exists(band, item), channel < shape.outputs]
        for axis, at, shift in zip(
            shape.axes, bands.coordinates(band, item), unravel(phase, shape.phases), strict=True
        ):
            position.append(at * axis.spacing + shift)
            conditions += [position[-1] < live(axis.live.out)] * bool(axis.live.out % axis.spacing)
        return Element(image, group * shape.outputs + channel, position, conditions)

    axes = {"tasks": product.tasks, "phase": math.prod(shape.phases), "item": bands.length}
    axes |= {"channel": blocks * width}
    conv.write(axes, stage("accumulators", axes, accumulators), element)


def _schedule_pack(conv: Convolution, tile: tiles.Tile) -> Schedule:
    sch = rewrites.start(conv.pack)
    w = loops_of(sch, "weights")
    vector, lane = split(sch, w.channel, tile.lanes)
    sch.reorder(w.group, w.block, vector, w.summand, w.step, *w.taps, lane, w.depth)  # as w is stored
    rewrites.parallelize(sch, w.group, w.block, vector)
    rewrites.specialize(sch, vector)
    for name in ("flags", "ranks", "listed") if conv.arithmetic.has_small_pairs else ():
        rewrites.parallelize(sch, *list(loops_of(sch, name))[:2])
    if conv.arithmetic.depth == 1:
        sch.vectorize(lane)
    return sch

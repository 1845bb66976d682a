"""Winograd convolution. A task transforms a band of tiles, multiplies and transforms back, all in cache.

for image, band, group, part of the channels:    tasks
    find the tiles that are safe, as in `winograd_guard`; in integers, all are
    for safe tile, vector of inputs:
        spectra[point, tile, vector] = B x
    for block of channels:
        for point, strip of tiles:
            for input channel:
                accumulators[tiles, vectors] += spectra[point, tile] * w[point, vector]
        for safe tile, vector:
            apply the epilogue, and store A products
    compute the other tiles directly, as in `winograd_fallback`

The blocks are tasks too. But an image with few tiles has few bands, and each thread would transform all of
them. There the threads share one band, and the guard, the transforms and the products are phases.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from tvm import te
from tvm.s_tir import Schedule

from convsmith.core.elements import SUM_BYTES
from convsmith.core.sizes import is_dynamic, typical
from convsmith.ops import winograd
from convsmith.ops.arithmetic import FLOAT, SHORT_PAIRS, Arithmetic
from convsmith.ops.convolution import Convolution, Element
from convsmith.ops.signature import for_each_image
from convsmith.ops.stages import Axes, Expr, only_if, opaque, reduction, stage, total, where
from convsmith.ops.staging import stage_pixels
from convsmith.schedules.algorithm import Algorithm, Config, Counts, Features, Job, Knobs, Scheduled
from convsmith.schedules.loops import loops_of, split, unroll
from convsmith.schedules.sizes import ceil_div, pieces, power_of_two_at_least, round_up

from . import gemm, rewrites, tiles, winograd_tiles, work
from .bands import Bands, flat_axes_for_staging
from .boxes import relative
from .costs import L3_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE, Costs, image_bytes, waste
from .dynamic_bands import Patches, Runs
from .rewrites import Loop
from .winograd_fallback import Fallback
from .winograd_guard import Guard
from .winograd_tiles import Tiling, define_spectra, schedule_spectra, size_knobs, unroll_stage

FEW_BANDS, ENOUGH_TASKS = 4, 16
COLD_OVERLAP = 2  # a network's weights come from memory, and prefetching hides about half of that
NIBBLES_A_STEP = 2.7  # products of 4-bit weights, without VNNI, in the time of a pair of 16-bit ones


@dataclass(frozen=True)
class Spectra:
    """The transformed tiles of one band."""

    tiling: Tiling
    arithmetic: Arithmetic
    bands: Bands
    staged: bool
    input_lanes: int

    @staticmethod
    def of(job: Job, tiling: Tiling, bands: int, pixels: int, images: int = 1) -> "Spectra":
        shape = job.geometry
        arithmetic, flat = SHORT_PAIRS if shape.element.is_integer else FLOAT, shape.rank
        lanes = min(job.target.lanes * arithmetic.depth, power_of_two_at_least(shape.inputs))
        staged = shape.element.is_integer or not (shape.layout.channels_last or shape.layout.block >= lanes)
        if staged:
            flat = flat_axes_for_staging(tiling.reaches, shape.inputs * arithmetic.x_bytes, job.machine.l2)
        return Spectra(
            tiling, arithmetic, Bands.cut(tiling.reaches, flat, bands, pixels, images), staged, lanes
        )

    def at_the_call(
        self,
        pixels: int,
    ) -> "Spectra":
        if self.staged:
            return replace(self, bands=Patches.like(self.bands, pixels, work.HALVES, compact=True))
        return replace(self, bands=Runs.like(self.bands, pixels, work.HALVES))

    @property
    def inputs(self) -> int:
        return round_up(self.tiling.geometry.inputs, self.input_lanes)

    @property
    def weight_bytes(self) -> int:
        shape = self.tiling.geometry
        return self.tiling.count * shape.inputs * shape.outputs * self.arithmetic.x_bytes

    def band_bytes(self, block_channels: int) -> int:
        pixel = self.inputs * self.arithmetic.x_bytes
        staged = math.prod(self.bands.input_sizes) * pixel * self.staged
        return self.bands.length * self.tiling.count * (pixel + SUM_BYTES * block_channels) + staged


class Winograd(Algorithm):
    name = "winograd"
    later_knobs: ClassVar[Config] = {"images": 1, "shared": 0}

    def refusal(self, job: Job) -> str | None:
        return winograd_tiles.refusal(job) or super().refusal(job) or self.conflict(job, self.default(job))

    def is_preferred(self, job: Job) -> bool:
        shape, pixels = job.geometry, math.prod(job.geometry.out)
        if shape.element.bytes == 1 and job.target.dot("uint8"):
            return False
        taps = math.prod(min(a.kernel, a.size) if a.out == 1 else a.kernel / a.spacing for a in shape.axes)
        steps = shape.inputs * taps / min(tiles.dense_arithmetic(job).depth, NIBBLES_A_STEP)
        direct = steps * _step_cycles(job, tiles.best_tile(_widening(job), pixels), pixels)
        direct += (
            steps * shape.outputs * SUM_BYTES / MEMORY_BYTES_PER_CYCLE * job.has_cold_weights / COLD_OVERLAP
        )
        # The direct method's phases of few taps run further below its estimate.
        return _cycles(job, self.default(job)) < (1.0 if shape.is_spread else 0.9) * direct

    def knobs(self, job: Job) -> Knobs:
        shape = job.geometry
        most_tiles = Spectra.of(job, Tiling.every(shape)[0], 1, 1).bands.total
        images = _image_knobs(job)
        return {
            **size_knobs(shape),
            **tiles.tile_knobs(job, math.prod(shape.out) * max(images.get("images", [1]))),
            **images,
            **work.work_knobs(most_tiles, ceil_div(shape.outputs, job.target.lanes)),
            **({"shared": (0, 1)} if _can_share(job) else {}),
            "unroll": Counts((1, 2, 4)),
            "prefetch": tiles.PREFETCH_DISTANCES,
        }

    def default(self, job: Job) -> Config:
        return dict(self._default(job))

    @functools.lru_cache(maxsize=64)  # noqa: B019 (an algorithm lives as long as the process)
    def _default(self, job: Job) -> Config:
        every = Tiling.every(job.geometry)
        tilings = [tiling for tiling in every if not _is_fragile(job, tiling)] or every[:1]
        configs = [config for tiling in tilings for config in _configs_for(_widening(job), tiling)]
        best = min(configs, key=lambda config: (bool(self.conflict(job, config)), _merit(job, config)))
        best = best if best.get("images", 1) > 1 else work.for_the_batch(job, best)
        if not _can_share(job):
            return best
        whole = _spectra(job, one_band := best | {"bands": 1, "parts": 1})
        bands = math.prod(_spectra(job, best).bands.tasks(job.problem.batch)) * job.geometry.groups
        if bands > FEW_BANDS or whole.weight_bytes <= max(2 * job.machine.l2, _shared_bytes(job, whole)):
            return best | {"shared": 0}
        return one_band | tiles.best_tile(job, whole.bands.total) | {"shared": 1}

    def conflict(self, job: Job, config: Config) -> str | None:
        spectra = _spectra(job, config)
        if spectra.band_bytes(tiles.tile_of(job, config).channels) > 2 * work.MAX_STAGED_BYTES:
            return "a band of tiles is too large"
        if config.get("shared") and _shared_bytes(job, spectra) > work.MAX_STAGED_BYTES:
            return "the tiles are too many to share"
        return (
            spectra.tiling.fault or work.image_conflict(config) or tiles.tile_conflict(_widening(job), config)
        )

    def features(self, job: Job, config: Config) -> Features:
        shape, spectra, tile = job.geometry, _spectra(job, config), tiles.tile_of(job, config)
        bands, batch, (x, y) = spectra.bands, job.problem.batch or 1, image_bytes(job)
        parts, blocks = work.channel_blocks(shape.outputs, tile.channels, config["parts"])
        planes, kept = math.prod(bands.tasks(batch)[:-1]) * shape.groups, spectra.band_bytes(tile.channels)
        count, pixel = planes * bands.shape[-1], spectra.inputs * spectra.arithmetic.x_bytes
        inputs = count * parts * bands.length * spectra.tiling.count * pixel
        products = count * bands.length * spectra.tiling.count * shape.outputs * SUM_BYTES
        weights_leave = shape.groups * spectra.weight_bytes / parts + kept > job.machine.l2
        missed = count * spectra.weight_bytes * weights_leave + inputs * blocks * (kept > job.machine.l2)
        edges = zip(shape.out, spectra.tiling.out, strict=True)
        return Costs(
            cycles=_cycles(job, config) * round_up(batch, bands.images) * shape.groups,
            near_bytes=pixel * (tile.channels + bands.length),
            task_bytes=kept,
            l2_traffic=inputs * blocks + products + count * spectra.weight_bytes,
            far_traffic=x * parts + y + missed,
            copies=inputs + products,
            accumulators=tile.pixels * tile.vectors,
            registers=tiles.registers(_widening(job), config),
            steps=shape.inputs / spectra.arithmetic.depth,
            tails=waste((bands.total, tile.pixels), (shape.outputs, tile.channels), *edges),
            tasks=planes * parts * blocks * max(bands.total / bands.length, 1),
        ).features(job)

    def schedule(self, job: Job, config: Config) -> Scheduled:
        tile, shape = tiles.tile_of(job, config), job.geometry
        spectra = _spectra(job, config).at_the_call(tile.pixels)
        parts, blocks = work.channel_blocks(shape.outputs, tile.channels, config["parts"])
        is_shared = bool(config.get("shared"))
        conv = job.convolution(spectra.arithmetic, 1 if is_shared else None)
        guarded = None
        if not shape.element.is_integer:
            guarded = (
                Guard(spectra.tiling, spectra.bands, job.target.lanes),
                Fallback(job, spectra.tiling, spectra.bands, tile),
            )
        _define(conv, spectra, tile, parts * blocks, guarded)

        sch = rewrites.start(conv.run, conv.y)
        result = loops_of(sch, "result")
        part, block, vector, lane = split(sch, result.channel, blocks, tile.vectors, tile.lanes)
        sch.reorder(part, block, result.item, vector, *result.points, lane)
        if guarded:
            sch.merge(part, guarded[1].part_loop(sch, blocks))
        *outer, lane = sch.get_loops(sch.get_sblock("result"))  # a merge makes new loops
        (*tasks, part, block, item, vector), points = outer[: -shape.rank], outer[-shape.rank :]
        rewrites.parallelize(sch, *tasks, part)
        rewrites.share_finer(sch, block)
        if guarded:
            guarded[1].schedule(sch, config["prefetch"])
        rewrites.skip_idle_iterations(sch, item)
        rewrites.specialize(sch, vector)
        _transform_output(sch, vector, points)
        hot = _multiply(sch, None if is_shared else block, tile, config)
        if tiles.streams_weights(job, config) and spectra.bands.length > tile.pixels:
            products, passes = parts * blocks * spectra.tiling.count, spectra.bands.tasks(job.problem.batch)
            rewrites.stream_weights(
                sch, hot, tile.channels * spectra.inputs * SUM_BYTES, shape.groups * products, passes
            )
        item = schedule_spectra(sch, "spectra", task := None if is_shared else part, spectra.input_lanes)
        if (
            guarded and task and not spectra.staged
        ):  # the guard does too little with each input to hide its fetch
            rewrites.prefetch(sch, item, "x", _next_band_bytes(job, spectra))
        if guarded:
            rewrites.place(sch, "has_safe", task)
            guarded[0].schedule(sch, task)
        if spectra.staged:
            rewrites.copy_pixels(sch, "staged", part, shape.layout, job.target.lanes)
        *rows, column = points
        unroll(sch, *rows[-1:])
        rewrites.store_tile(sch, shape.out_layout, column, lane, neighbours=shape.axes[-1].dilation == 1)
        pack = _schedule_pack(conv, tile)
        for each in guarded or ():
            each.schedule_pack(pack)
        functions, packed_bytes = rewrites.scheduled(conv, sch, pack)
        if is_shared and not job.fusion:  # so that it takes any batch in the same workspace
            functions["run"] = for_each_image(functions["run"], ("x", "residual", "y"))
        return Scheduled(functions, packed_bytes)


def _merit(job: Job, config: Config) -> float:
    """Estimates the time, with a small charge for too few tasks, since the estimate is no finer than that."""
    blocks = ceil_div(job.geometry.outputs, tiles.tile_of(job, config).channels)
    tasks = (
        math.prod(_spectra(job, config).bands.tasks(job.problem.batch or 1)) * job.geometry.groups * blocks
    )
    return _cycles(job, config) * (1 if tasks >= ENOUGH_TASKS else 1.05)


def _can_share(job: Job) -> bool:
    """Whether the number of tiles is known, and they need no copy."""
    has_known_batch = not is_dynamic(job.fusion.x.shape[0]) if job.fusion else job.problem.batch == 1
    is_staged = Spectra.of(job, Tiling.every(job.geometry)[0], 1, 1).staged
    return has_known_batch and not (job.geometry.is_dynamic or is_staged)


def _shared_bytes(job: Job, spectra: Spectra) -> int:
    bands = math.prod(spectra.bands.tasks(job.problem.batch)) * job.geometry.groups
    return bands * spectra.band_bytes(job.geometry.outputs)


def _next_band_bytes(job: Job, spectra: Spectra) -> int:
    """Estimates how far the next band's input lies past this one's, or gives 0 if that is of no use."""
    shape, bands = job.geometry, spectra.bands
    if not shape.layout.channels_last or bands.images > 1 or bands.total <= bands.length:
        return 0
    x = job.fusion.x.access.strides[2:] if job.fusion else None
    sizes = [axis.size for axis in shape.axes]
    pitches = x or [shape.groups * shape.inputs * math.prod(sizes[i + 1 :]) for i in range(shape.rank)]
    axis = next(
        i for i in range(shape.rank) if math.prod(bands.grid[i + 1 :]) <= bands.length or i + 2 >= shape.rank
    )
    reach = bands.reaches[axis]
    ahead = ceil_div(bands.length, math.prod(bands.grid[axis + 1 :]) * reach.period) * reach.step
    return max(ahead * typical(pitches[axis]), 0) * shape.element.bytes


def _widening(job: Job) -> Job:
    """Returns the job as the register tile sees it, since transformed weights don't fit four bits."""
    return replace(job, widens_weights=True) if job.geometry.weight.bits == 4 else job


def _spectra(job: Job, config: Config) -> Spectra:
    tiling = Tiling.of(job.geometry, config)
    return Spectra.of(job, tiling, config["bands"], config["pixels"], config.get("images", 1))


def _image_knobs(job: Job) -> Knobs:
    shape = job.geometry
    return {} if shape.element.is_integer else work.image_knobs(job, ceil_div(math.prod(shape.out), 8))


def _is_fragile(job: Job, tiling: Tiling) -> bool:
    """Whether its weights swell so much that it wins only while nothing else wants the last cache."""
    shape = job.geometry
    leaves_l2 = Spectra.of(job, tiling, 1, 1).weight_bytes * shape.groups > job.machine.l2
    return leaves_l2 and tiling.count > shape.taps << shape.rank


def _configs_for(job: Job, tiling: Tiling) -> list[Config]:
    l2, whole = job.machine.l2, Spectra.of(job, tiling, 1, 1)
    streams = whole.weight_bytes * job.geometry.groups > l2
    # Each band reads all the weights: if they stay in L2 it can be short, and leave room for the images.
    budget, shortest = (l2, 24) if streams else (max(min(whole.weight_bytes // 2, l2 // 4), l2 // 8), 12)
    tile_bytes = tiling.count * (whole.inputs + 4 * job.target.lanes) * SUM_BYTES
    fewest = ceil_div(whole.bands.total, max(budget // tile_bytes, shortest))
    fixed = tiling.config | {
        "unroll": tiles.usual_unroll(job),
        "prefetch": tiles.PREFETCH_DISTANCES[-1] * streams,
    }
    splits = (
        work.split_work(job, whole.bands, count, streams, far_weights=streams)
        for count in (fewest, fewest + ceil_div(fewest, 4), 2 * fewest)
    )
    if not _image_knobs(job):
        return [fixed | split for split in splits]
    configs, most = [fixed | split | {"images": 1} for split in splits], max(budget // tile_bytes, shortest)
    if (images := min(most // whole.bands.total, job.problem.batch)) > 1:
        images = ceil_div(job.problem.batch, ceil_div(job.problem.batch, images))
        bands = Spectra.of(job, tiling, 1, 1, images).bands
        configs.append(fixed | work.split_channels(job, bands, far_weights=streams) | {"images": images})
    return configs


def _step_cycles(job: Job, config: Config, items: int) -> float:
    """An integer product that its instruction doesn't also add takes two."""
    return tiles.step_cycles(_widening(job), config, items) * (2 if tiles.adds_apart(job) else 1)


def _cycles(job: Job, config: Config) -> float:
    """Estimated time of all cores together, for one group of one image."""
    shape, spectra, total = job.geometry, _spectra(job, config), 0.0
    weights = spectra.weight_bytes * shape.groups
    bandwidth = L3_BYTES_PER_CYCLE if weights <= job.machine.last_cache else MEMORY_BYTES_PER_CYCLE
    first_read = spectra.weight_bytes / MEMORY_BYTES_PER_CYCLE * job.has_cold_weights / COLD_OVERLAP
    streaming = spectra.weight_bytes / bandwidth if weights > job.machine.l2 else 0
    steps = spectra.tiling.count * (shape.inputs / spectra.arithmetic.depth + 2)  # two for storing the sums
    vectors = spectra.inputs / spectra.input_lanes * config["parts"] + ceil_div(
        shape.outputs, job.target.lanes
    )
    for count, items in pieces(spectra.bands.total, spectra.bands.length):
        products = steps * _step_cycles(job, config, items)
        total += count * (
            max(products, streaming)
            + min(products, streaming) / 2
            + items * spectra.tiling.transform_cycles(vectors)
        )
    return (total * math.prod(spectra.bands.shape[:-1]) + first_read) / spectra.bands.images


def _define(
    conv: Convolution, spectra: Spectra, tile: tiles.Tile, blocks: int, guarded: tuple[Guard, Fallback] | None
) -> None:
    shape, tiling, bands, arithmetic = conv.geometry, spectra.tiling, spectra.bands, spectra.arithmetic
    tasks: Any = (*bands.tasks(conv.run.batch), shape.groups)
    width, weights = tile.channels, _define_weights(conv, spectra, tile, blocks)
    staged = (
        gemm.stage_band(conv, bands, stage_pixels, spectra.inputs, shape.inputs) if spectra.staged else None
    )

    def read(task: Sequence[Expr], item: Expr, point: Sequence[Expr], channel: Expr) -> Expr:
        (_, *band, group), image = task, bands.image(task[0], bands.member(item), conv.run.batch)
        position, exists = tiling.inputs(bands.coordinates(band, item), point), bands.exists(band, item)
        if staged:
            return where(exists, staged(task, channel, relative(position, bands.corner(band))))
        inside = [*exists, *conv.x.holds(position), channel < shape.inputs]
        return conv.input(image, group * shape.inputs + channel, position, inside)

    def is_transformed(task: Sequence[Expr], item: Expr) -> list[Expr]:
        return [*bands.is_begun(task[1:-1], item), *([opaque(is_safe(*task, item)) > 0] if guarded else [])]

    def is_multiplied(task: Sequence[Expr], item: Expr) -> list[Expr]:
        own = [opaque(has_safe(*task, item // tile.pixels)) > 0] if guarded else []
        return [*bands.is_begun(task[1:-1], item), *own]

    if guarded:
        is_safe, (pixel,) = guarded[0].define(conv, tasks, read), reduction(pixel=tile.pixels)
        has_safe = stage(
            "has_safe",
            {"tasks": tasks, "strip": bands.length // tile.pixels},
            lambda task, strip: te.max(is_safe(*task, strip * tile.pixels + pixel), pixel),
        )

    to_spectra = [t.input for t in tiling.transforms]
    x_spectra = define_spectra(
        "spectra", tasks, bands.length, to_spectra, spectra.inputs, read, is_transformed
    )
    k = reduction(step=ceil_div(shape.inputs, arithmetic.depth), depth=arithmetic.depth)

    def product(task: list[Expr], point: list[Expr], item: Expr, channel: Expr) -> Expr:
        x = x_spectra(*task, *point, item, opaque(k.step * arithmetic.depth + k.depth))
        x = where(bands.is_begun(task[1:-1], item), x)
        w = weights(task[-1], channel // width, *point, k.step, channel % width, k.depth)
        return total(arithmetic.product(x, w), k)

    def kept(task: list[Expr], item: Expr, point: list[Expr], channel: Expr) -> Expr:
        wanted = [channel // tile.lanes * tile.lanes < shape.outputs]
        wanted += [] if shape.is_dynamic else bands.exists(task[1:-1], item)
        return only_if(is_multiplied(task, item), where(wanted, accumulators(*task, *point, item, channel)))

    def element(task: list[Expr], item: Expr, within: list[Expr], channel: Expr) -> Element:
        (_, *band, group), image = task, bands.image(task[0], bands.member(item), conv.run.batch)
        position = tiling.outputs(bands.coordinates(band, item), within)
        conditions = [*bands.exists(band, item), channel < shape.outputs, *tiling.exist(position)]
        return Element(image, group * shape.outputs + channel, position, conditions)

    by_point = {"tasks": tasks, "points": tiling.points, "item": bands.length, "channel": blocks * width}
    by_tile: Axes = {name: by_point[name] for name in ("tasks", "item", "points", "channel")}
    accumulators = stage("accumulators", by_point, product)
    matrices = [t.output for t in tiling.transforms]
    outputs = winograd.transform(stage("products", by_tile, kept), matrices, range(shape.rank), "output")
    exact = (lambda *i: winograd.unscaled(outputs(*i), tiling.scale)) if shape.element.is_integer else outputs
    conv.write(
        {**by_tile, "points": tiling.out},
        exact,
        element,
        wanted=lambda task, item, *_: is_transformed(task, item),
    )
    if guarded:
        guarded[1].define(conv, tasks, blocks, read, element, is_safe)


def _define_weights(conv: Convolution, spectra: Spectra, tile: tiles.Tile, blocks: int) -> te.Tensor:
    """Integer weights are scaled along each transformed axis, which clears their fractions."""
    shape, tiling, depth, width = conv.geometry, spectra.tiling, spectra.arithmetic.depth, tile.channels
    steps = ceil_div(shape.inputs, depth)

    def given(place: list[Expr], within: Expr, taps: list[Expr], lane: Expr) -> Expr:
        group, block, step = place
        return conv.weight(group, block * width + lane, step * depth + within, taps)

    axes = {"tiles": (shape.groups, blocks, steps), "item": depth, "points": shape.kernel, "lane": width}
    factors = [winograd.GROWTH[size].scale if shape.element.is_integer else 1 for size in tiling.sizes]
    matrices = [t.weight.scaled(factor) for t, factor in zip(tiling.transforms, factors, strict=True)]
    w_spectra = winograd.transform(stage("given", axes, given), matrices, range(shape.rank)[::-1], "filter")

    def packed(group: Expr, block: Expr, point: list[Expr], step: Expr, lane: Expr, within: Expr) -> Expr:
        return w_spectra(group, block, step, within, *point, lane).astype(spectra.arithmetic.w)

    layout = {"group": shape.groups, "block": blocks, "points": tiling.points, "step": steps}
    return conv.packed(stage("weights", layout | {"channel": width, "depth": depth}, packed))


def _transform_output(sch: Schedule, tile: Loop, within: Sequence[Loop]) -> None:
    """A volume is transformed across its planes first, and then goes through registers plane by plane."""
    rank = len(within)
    for axis in reversed(range(rank)):
        across_planes = rank == 3 and axis == 0
        at = within[0] if rank == 3 and axis else tile
        unroll_stage(sch, f"output{axis}", at, axis, rolls_one=across_planes)


def _multiply(sch: Schedule, block: Loop | None, tile: tiles.Tile, config: Config) -> Loop:
    """One matrix product for each point: the band's tiles by a block of channels. Returns the hot loop."""
    products = rewrites.place(sch, "products", block)
    strip, pixel = split(sch, products.item, tile.pixels)
    own, vector, lane = split(sch, products.channel, tile.vectors, tile.lanes)
    sch.reorder(own, *products.points, strip, pixel, vector, lane)
    if not block:
        rewrites.parallelize(sch, *products.tasks, own, *products.points)
    rewrites.specialize(sch, strip)
    rewrites.skip_idle_iterations(sch, strip)
    accumulators = rewrites.compute_at(sch, "accumulators", strip, local=True)
    hot = tiles.multiply_tile(sch, "accumulators", accumulators, [], tile, config["unroll"])
    rewrites.prefetch(sch, hot, "weights", config["prefetch"])
    unroll(sch, pixel, vector)
    sch.vectorize(lane)
    rewrites.avoid_set_conflicts(sch, "products", -len(products.points) - 2)
    return hot


def _schedule_pack(conv: Convolution, tile: tiles.Tile) -> Schedule:
    sch, rank = rewrites.start(conv.pack), conv.geometry.rank
    w = loops_of(sch, "weights")
    vector, lane = split(sch, w.channel, tile.lanes)
    sch.reorder(w.group, w.block, vector, w.step, w.depth, *w.points, lane)
    rewrites.parallelize(sch, w.group, w.block, vector)
    rewrites.specialize(sch, vector)
    for axis in range(rank):
        unroll_stage(sch, f"filter{axis}", w.depth, axis, rolls_one=rank > 1)
    sch.vectorize(rewrites.compute_at(sch, "given", w.depth, local=True).lane)
    if conv.arithmetic.depth == 1:
        sch.vectorize(lane)
    return sch

"""Winograd convolution. A task transforms a band of tiles, multiplies and transforms back, all in cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te
from tvm.s_tir import Schedule

from convsmith.ops import winograd
from convsmith.ops.arithmetic import FLOAT, SHORT_PAIRS, Arithmetic
from convsmith.ops.convolution import Convolution, Element
from convsmith.ops.signature import Expr, opaque, reduce_axes, where
from convsmith.ops.staging import stage_pixels
from convsmith.schedules.algorithm import LAST_CACHE_SHARE, Algorithm, Config, Counts, Job, Knobs, Scheduled
from convsmith.schedules.loops import loops_of, split, unroll
from convsmith.schedules.sizes import ceil_div, pieces, power_of_two_at_least, round_up

from . import gemm, rewrites, tiles, winograd_tiles, work
from .bands import Bands, flat_axes_for_staging
from .boxes import relative
from .rewrites import Loop
from .winograd_tiles import Tiling, define_spectra, schedule_spectra, size_knobs, unroll_stage

L3_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE = 20, 6  # for one core


@dataclass(frozen=True)
class Plan:
    tiling: Tiling
    arithmetic: Arithmetic
    bands: Bands
    staged: bool
    input_lanes: int

    @staticmethod
    def of(job: Job, tiling: Tiling, bands: int, pixels: int) -> "Plan":
        shape = job.geometry
        arithmetic, flat = SHORT_PAIRS if shape.quantized else FLOAT, shape.rank
        lanes = min(job.target.lanes * arithmetic.depth, power_of_two_at_least(shape.inputs))
        staged = shape.quantized or not (shape.layout.channels_last or shape.layout.block >= lanes)
        if staged:
            flat = flat_axes_for_staging(tiling.reaches, shape.inputs * arithmetic.x_bytes, job.machine.l2)
        return Plan(tiling, arithmetic, Bands.cut(tiling.reaches, flat, bands, pixels), staged, lanes)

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
        return self.bands.length * self.tiling.count * (pixel + 4 * block_channels) + staged


class Winograd(Algorithm):
    name = "winograd"

    def refusal(self, job: Job) -> str | None:
        shape = job.geometry
        if refusal := winograd_tiles.refusal(job) or super().refusal(job):
            return refusal
        if shape.quantized and shape.inputs * shape.taps * 255 * 255 << shape.rank >= 2**31:
            return "the scaled sums could overflow int32"
        return self.conflict(job, self.default(job))

    def is_preferred(self, job: Job) -> bool:
        shape, pixels = job.geometry, math.prod(job.geometry.out)
        if shape.quantized and job.target.has_vnni:
            return False
        steps = shape.inputs * shape.taps / tiles.arithmetic_for(job).depth
        return _cycles(job, self.default(job)) < 0.9 * steps * tiles.step_cycles(
            job, tiles.best_tile(job, pixels), pixels
        )

    def knobs(self, job: Job) -> Knobs:
        shape = job.geometry
        most_tiles = Plan.of(job, Tiling.every(shape)[0], 1, 1).bands.total
        return {
            **size_knobs(shape),
            **tiles.tile_knobs(job, math.prod(shape.out)),
            **work.work_knobs(job, most_tiles, ceil_div(shape.outputs, job.target.lanes)),
            "unroll": Counts((1, 2, 4)),
            "prefetch": tiles.PREFETCH_DISTANCES,
        }

    def default(self, job: Job) -> Config:
        configs = [config for tiling in Tiling.every(job.geometry) for config in _configs_for(job, tiling)]
        best = min(configs, key=lambda config: (bool(self.conflict(job, config)), _cycles(job, config)))
        return work.for_the_batch(job, best)

    def conflict(self, job: Job, config: Config) -> str | None:
        plan = _plan(job, config)
        if plan.band_bytes(tiles.tile_of(job, config).channels) > 2 * work.MAX_STAGED_BYTES:
            return "a band of tiles is too large"
        return plan.tiling.fault or tiles.tile_conflict(job, config)

    def schedule(self, job: Job, config: Config) -> Scheduled:
        tile, plan, shape, rank = (
            tiles.tile_of(job, config),
            _plan(job, config),
            job.geometry,
            job.geometry.rank,
        )
        parts, blocks = work.channel_blocks(shape.outputs, tile.channels, config["parts"])
        conv = Convolution(job.problem, plan.arithmetic)
        _define(conv, plan, tile, parts * blocks)

        sch = rewrites.start(conv.run, conv.y)
        loops = loops_of(sch, "result")
        tasks, (item, *within, channel) = loops[: -rank - 2], loops[-rank - 2 :]
        part, block, vector, lane = split(sch, channel, blocks, tile.vectors, tile.lanes)
        sch.reorder(part, block, item, vector, *within, lane)
        rewrites.parallelize(sch, *tasks, part)
        rewrites.specialize(sch, vector)
        _transform_output(sch, vector, within)
        _multiply(sch, block, tile, config, rank)
        schedule_spectra(sch, "spectra", part, rank, plan.input_lanes)
        if plan.staged:
            rewrites.copy_pixels(sch, "staged", part, shape.layout, job.target.lanes)
        unroll(sch, *within[-2:-1])
        rewrites.store_tile(sch, shape.layout, within[-1], lane, neighbours=shape.axes[-1].dilation == 1)
        return rewrites.scheduled(conv, sch, _schedule_pack(conv, tile))


def _plan(job: Job, config: Config) -> Plan:
    return Plan.of(job, Tiling.of(job.geometry, config), config["bands"], config["pixels"])


def _configs_for(job: Job, tiling: Tiling) -> list[Config]:
    l2, whole = job.machine.l2, Plan.of(job, tiling, 1, 1)
    streams = whole.weight_bytes > l2
    # A band shares L2 with the weights if they fit; if not, each band streams them, so bands are long.
    budget, shortest = (l2, 24) if streams else (max(l2 * 3 // 4 - whole.weight_bytes, l2 // 4), 12)
    tile_bytes = tiling.count * (whole.inputs + 4 * job.target.lanes) * 4
    fewest = ceil_div(whole.bands.total, max(budget // tile_bytes, shortest))
    fixed = tiling.config | {
        "unroll": tiles.usual_unroll(job),
        "prefetch": tiles.PREFETCH_DISTANCES[-1] * streams,
    }
    splits = (
        work.split_work(job, whole.bands, count, streams, far_weights=streams)
        for count in (fewest, 2 * fewest)
    )
    return [fixed | split for split in splits]


def _cycles(job: Job, config: Config) -> float:
    """Estimated time of all cores together, for one group of one image."""
    shape, plan, total = job.geometry, _plan(job, config), 0.0
    bandwidth = L3_BYTES_PER_CYCLE if plan.weight_bytes <= LAST_CACHE_SHARE else MEMORY_BYTES_PER_CYCLE
    streaming = plan.weight_bytes / bandwidth if plan.weight_bytes > job.machine.l2 else 0
    steps = plan.tiling.count * (shape.inputs / plan.arithmetic.depth + 2)  # two for storing the sums
    vectors = plan.inputs / plan.input_lanes * config["parts"] + ceil_div(shape.outputs, job.target.lanes)
    for count, items in pieces(plan.bands.total, plan.bands.length):
        products = steps * tiles.step_cycles(job, config, items)
        total += count * (
            max(products, streaming)
            + min(products, streaming) / 2
            + items * plan.tiling.transform_cycles(vectors)
        )
    return total * math.prod(plan.bands.shape[:-1])


def _define(conv: Convolution, plan: Plan, tile: tiles.Tile, blocks: int) -> None:
    shape, tiling, bands, arithmetic = conv.geometry, plan.tiling, plan.bands, plan.arithmetic
    tasks: Any = (conv.run.batch, *bands.shape, shape.groups)
    lead, width, weights = len(tasks), tile.channels, _define_weights(conv, plan, tile, blocks)
    staged = gemm.stage_band(conv, bands, stage_pixels, plan.inputs, shape.inputs) if plan.staged else None

    def read(task: Sequence[Expr], item: Expr, point: Sequence[Expr], channel: Expr) -> Expr:
        image, *band, group = task
        position, exists = tiling.inputs(bands.coordinates(band, item), point), bands.exists(band, item)
        if staged:
            return where(exists, staged(task, channel, relative(position, bands.corner(band))))
        inside = [*exists, *conv.x.holds(position), channel < shape.inputs]
        return conv.input(image, group * shape.inputs + channel, position, inside)

    spectra = define_spectra("spectra", tasks, bands, [t.input for t in tiling.transforms], plan.inputs, read)
    step, within = reduce_axes("k", (ceil_div(shape.inputs, arithmetic.depth), arithmetic.depth))

    def product(*index: Expr) -> Expr:
        *outer, item, channel = index
        x = spectra(*outer, item, opaque(step * arithmetic.depth + within))
        w = weights(outer[lead - 1], channel // width, *outer[lead:], step, channel % width, within)
        return te.sum(arithmetic.product(x, w), [step, within])

    sums = te.compute((*tasks, *tiling.points, bands.length, blocks * width), product, "sums")

    def kept(*index: Expr) -> Expr:
        task, (item, *points, channel) = index[:lead], index[lead:]
        wanted = [*bands.exists(task[1:-1], item), channel // tile.lanes * tile.lanes < shape.outputs]
        return where(wanted, sums(*task, *points, item, channel))

    products = te.compute((*tasks, bands.length, *tiling.points, blocks * width), kept, "products")
    outputs = winograd.transform(products, [t.output for t in tiling.transforms], range(shape.rank), "output")

    def element(*index: Expr) -> Element:
        (image, *band, group), (item, *within, channel) = index[:lead], index[lead:]
        position = tiling.outputs(bands.coordinates(band, item), within)
        conditions = [*bands.exists(band, item), channel < shape.outputs, *tiling.exist(position)]
        return Element(image, group * shape.outputs + channel, position, conditions)

    doublings = sum(size > 1 for size in tiling.sizes) * shape.quantized
    conv.write(outputs.shape[1:], lambda *i: outputs(*i) >> doublings if doublings else outputs(*i), element)


def _define_weights(conv: Convolution, plan: Plan, tile: tiles.Tile, blocks: int) -> te.Tensor:
    """Integer weights are doubled along each transformed axis, which clears the halves of F(2, 3)."""
    shape, tiling, depth, width = conv.geometry, plan.tiling, plan.arithmetic.depth, tile.channels
    steps = ceil_div(shape.inputs, depth)

    def given(group: Expr, block: Expr, step: Expr, within: Expr, *index: Expr) -> Expr:
        return conv.weight(group, block * width + index[-1], step * depth + within, index[:-1])

    filters = te.compute((shape.groups, blocks, steps, depth, *shape.kernel, width), given, "given")
    factors = [2 if shape.quantized and size > 1 else 1 for size in tiling.sizes]
    matrices = [t.weight.scaled(factor) for t, factor in zip(tiling.transforms, factors, strict=True)]
    spectra = winograd.transform(filters, matrices, range(shape.rank)[::-1], "filter")

    def packed(group: Expr, block: Expr, *index: Expr) -> Expr:
        *points, step, lane, within = index
        return spectra(group, block, step, within, *points, lane).astype(plan.arithmetic.w)

    return conv.packed(
        te.compute((shape.groups, blocks, *tiling.points, steps, width, depth), packed, "weights")
    )


def _transform_output(sch: Schedule, tile: Loop, within: Sequence[Loop]) -> None:
    """A volume is transformed across its planes first, and then goes through registers plane by plane."""
    rank = len(within)
    for axis in reversed(range(rank)):
        across_planes = rank == 3 and axis == 0
        at = within[0] if rank == 3 and axis else tile
        unroll_stage(sch, f"output{axis}", at, rank, axis, rolls_one=across_planes)


def _multiply(sch: Schedule, block: Loop, tile: tiles.Tile, config: Config, rank: int) -> None:
    """One matrix product for each point: the band's tiles by a block of output channels."""
    item, *points, channel = rewrites.compute_at(sch, "products", block)[-rank - 2 :]
    strip, pixel = split(sch, item, tile.pixels)
    vector, lane = split(sch, channel, tile.lanes)
    sch.reorder(*points, strip, pixel, vector, lane)
    rewrites.specialize(sch, strip)
    inner = rewrites.compute_at(sch, "sums", strip, local=True)[-4:]
    hot = tiles.multiply_tile(sch, "sums", [], inner, tile, config["unroll"])
    rewrites.prefetch(sch, hot, "weights", config["prefetch"])
    unroll(sch, pixel, vector)
    sch.vectorize(lane)
    rewrites.avoid_set_conflicts(sch, "products", -rank - 2)


def _schedule_pack(conv: Convolution, tile: tiles.Tile) -> Schedule:
    sch, rank = rewrites.start(conv.pack), conv.geometry.rank
    group, block, *points, step, channel, depth = loops_of(sch, "weights")
    vector, lane = split(sch, channel, tile.lanes)
    sch.reorder(group, block, vector, step, depth, *points, lane)
    rewrites.parallelize(sch, group, block, vector)
    rewrites.specialize(sch, vector)
    for axis in range(rank):
        unroll_stage(sch, f"filter{axis}", depth, rank, axis, rolls_one=rank > 1)
    sch.vectorize(rewrites.compute_at(sch, "given", depth, local=True)[-1])
    if conv.arithmetic.depth == 1:
        sch.vectorize(lane)
    return sch

"""Winograd convolution. A task transforms a band of tiles, multiplies and transforms back, all in cache.

Each axis has its own tile size. One of 1 leaves that axis direct, so it may have any stride and kernel.
A dilated axis is that many interleaved dense ones.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te
from tvm.s_tir import Schedule

from convsmith.ops import winograd
from convsmith.ops.arithmetic import FLOAT, SHORT_PAIRS, Arithmetic
from convsmith.ops.convolution import Convolution, Element
from convsmith.ops.geometry import Axis, Geometry
from convsmith.ops.signature import Expr, opaque, reduce_axes, where
from convsmith.ops.staging import stage_pixels
from convsmith.schedules.algorithm import LAST_CACHE_SHARE, Algorithm, Config, Counts, Job, Knobs, Scheduled
from convsmith.schedules.sizes import ceil_div, ladder, pieces, power_of_two_at_least, round_up
from convsmith.targets.cpu import hints

from . import gemm, rewrites, tiles
from .bands import Bands, Reach, flat_axes_for_staging
from .rewrites import Loop

MAX_POINTS = 216
MAX_TAPS = 7  # along an axis that stays direct
L3_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE = 20, 6  # for one core


@dataclass(frozen=True)
class Plan:
    geometry: Geometry
    arithmetic: Arithmetic
    sizes: tuple[int, ...]  # outputs in a tile, along each axis
    bands: Bands
    staged: bool
    input_lanes: int

    @property
    def points(self) -> tuple[int, ...]:
        return tuple(
            size + axis.kernel - 1 for size, axis in zip(self.sizes, self.geometry.axes, strict=True)
        )

    @property
    def transforms(self) -> list[winograd.Transforms]:
        return [winograd.transforms(*pair) for pair in zip(self.sizes, self.geometry.kernel, strict=True)]

    @property
    def inputs(self) -> int:
        return round_up(self.geometry.inputs, self.input_lanes)

    def origin(self, band: Sequence[Expr], item: Expr) -> list[Expr]:
        """A tile's first output."""
        return [
            at if size == 1 else at // axis.dilation * size * axis.dilation + at % axis.dilation
            for axis, size, at in zip(
                self.geometry.axes, self.sizes, self.bands.coordinates(band, item), strict=True
            )
        ]


class Winograd(Algorithm):
    name = "winograd"

    def refusal(self, job: Job) -> str | None:
        shape = job.geometry
        if not (job.fast_math or shape.quantized):
            return "fast_math is off"
        if shape.is_spread or all(_tile_sizes(job, axis) == (1,) for axis in shape.axes):
            return f"no axis has stride 1 and {'3' if shape.quantized else '2 to 5'} taps"
        if max(shape.kernel) > MAX_TAPS or _points(shape, _smallest_tile(job)) > MAX_POINTS:
            return "the kernel is too large"
        if shape.inputs < 2:
            return "with one input channel the transforms cost more than they save"
        if shape.quantized and shape.inputs * shape.taps * 255 * 255 << shape.rank >= 2**31:
            return "the scaled sums could overflow int32"
        smallest = _plan(job, _smallest_tile(job), 1 << 62, 1)
        if _band_bytes(smallest, 0) > gemm.MAX_STAGED_BYTES // tiles.MAX_PIXELS:
            return "one tile's inputs are too large"
        return None

    def is_preferred(self, job: Job) -> bool:
        shape = job.geometry
        if shape.quantized and job.target.has_vnni:
            return False
        pixels = math.prod(shape.out)
        direct = tiles.step_cycles(job, tiles.best_tile(job, pixels), pixels) * shape.inputs * shape.taps
        return _cycles(job, self.default(job)) < 0.9 * direct / _arithmetic(job).depth

    def knobs(self, job: Job) -> Knobs:
        shape = job.geometry
        items = _plan(job, _smallest_tile(job), 1, 1).bands.total
        return {
            **{
                name: _tile_sizes(job, axis)
                for name, axis in zip(_size_knobs(shape), shape.axes, strict=True)
            },
            **tiles.tile_knobs(job, math.prod(shape.out)),
            **gemm.work_knobs(job, items, ceil_div(shape.outputs, job.target.lanes)),
            "unroll": Counts((1, 2, 4)),
            "prefetch": gemm.PREFETCH_DISTANCES,
        }

    def default(self, job: Job) -> Config:
        every_size = itertools.product(*(_tile_sizes(job, axis) for axis in job.geometry.axes))
        configs = (_default_for(job, sizes) for sizes in every_size if max(sizes) > 1)
        usable = [config for config in configs if not self.conflict(job, config)]
        return min(usable, key=lambda config: _cycles(job, config))

    def conflict(self, job: Job, config: Config) -> str | None:
        sizes = _sizes(job, config)
        if max(sizes) == 1 or _points(job.geometry, sizes) > MAX_POINTS:
            return f"a tile must have several outputs and at most {MAX_POINTS} points"
        plan = _plan(job, sizes, config["bands"], config["pixels"])
        if _band_bytes(plan, tiles.tile_of(job, config).channels) > 2 * gemm.MAX_STAGED_BYTES:
            return "a band is too large"
        return tiles.tile_conflict(job, config)

    def schedule(self, job: Job, config: Config) -> Scheduled:
        tile, shape = tiles.tile_of(job, config), job.geometry
        plan = _plan(job, _sizes(job, config), config["bands"], tile.pixels)
        parts, blocks = gemm.channel_blocks(shape.outputs, tile.channels, config["parts"])
        conv = Convolution(job.problem, plan.arithmetic)
        _define(conv, plan, tile, parts * blocks)

        sch = rewrites.start(conv.run, conv.y)
        *tasks, item = (loops := rewrites.loops_of(sch, "result"))[: -shape.rank - 1]
        *within, channel = loops[-shape.rank - 1 :]
        part, block, vector, lane = rewrites.split(sch, channel, blocks, tile.vectors, tile.lanes)
        sch.reorder(part, block, item, vector, *within, lane)
        rewrites.parallelize(sch, *tasks, part)
        rewrites.specialize(sch, vector)
        _transform_in_registers(sch, "output", reversed(range(shape.rank)), within, vector, tile.lanes)
        _multiply(sch, block, tile, config, shape.rank)
        _transform_input(sch, part, plan)
        if plan.staged:
            rewrites.copy_pixels(sch, "staged", part, shape.layout, job.target.lanes)
        rewrites.unroll(sch, *within[-2:-1])
        rewrites.store_tile(sch, shape.layout, within[-1], lane)
        return rewrites.scheduled(conv, sch, _schedule_pack(conv, tile))


def _arithmetic(job: Job) -> Arithmetic:
    return SHORT_PAIRS if job.geometry.quantized else FLOAT


def _size_knobs(shape: Geometry) -> list[str]:
    return [f"tile_{letter}" for letter in "dhw"[-shape.rank :]]


def _sizes(job: Job, config: Config) -> tuple[int, ...]:
    return tuple(config[name] for name in _size_knobs(job.geometry))


def _tile_sizes(job: Job, axis: Axis) -> tuple[int, ...]:
    if axis.stride > 1 or not 2 <= axis.kernel < winograd.MAX_PRODUCTS:
        return (1,)
    if job.geometry.quantized:  # only F(2, 3) keeps its transforms within 16 bits
        return (1, 2) if axis.kernel == 3 else (1,)
    return tuple(range(1, winograd.MAX_PRODUCTS - axis.kernel + 2))


def _smallest_tile(job: Job) -> tuple[int, ...]:
    return tuple(min(2, _tile_sizes(job, axis)[-1]) for axis in job.geometry.axes)


def _points(shape: Geometry, sizes: Sequence[int]) -> int:
    return math.prod(size + taps - 1 for size, taps in zip(sizes, shape.kernel, strict=True))


def _reach(axis: Axis, size: int) -> Reach:
    if size == 1:
        return Reach.of(axis)
    step = size * axis.dilation
    items = axis.out // step * axis.dilation + min(axis.out % step, axis.dilation)
    return Reach(items, step, -axis.before, (size + axis.kernel - 1) * axis.dilation, axis.dilation)


def _plan(job: Job, sizes: Sequence[int], bands: int, pixels: int) -> Plan:
    shape, arithmetic = job.geometry, _arithmetic(job)
    reaches = [_reach(axis, size) for axis, size in zip(shape.axes, sizes, strict=True)]
    lanes = min(job.target.lanes * arithmetic.depth, power_of_two_at_least(shape.inputs))
    staged = shape.quantized or not (shape.layout.channels_last or shape.layout.block >= lanes)
    flat = shape.rank
    if staged:
        flat = flat_axes_for_staging(reaches, shape.inputs * arithmetic.x_bytes, job.machine.l2)
    return Plan(shape, arithmetic, tuple(sizes), Bands.cut(reaches, flat, bands, pixels), staged, lanes)


def _band_bytes(plan: Plan, block_channels: int) -> int:
    per_tile = math.prod(plan.points) * (plan.inputs * plan.arithmetic.x_bytes + 4 * block_channels)
    staged = math.prod(plan.bands.input_sizes) * plan.inputs * plan.arithmetic.x_bytes * plan.staged
    return plan.bands.length * per_tile + staged


def _weight_bytes(plan: Plan) -> int:
    return math.prod(plan.points) * plan.geometry.inputs * plan.geometry.outputs * plan.arithmetic.x_bytes


def _default_for(job: Job, sizes: Sequence[int]) -> Config:
    shape, l2, whole = job.geometry, job.machine.l2, _plan(job, sizes, 1, 1)
    total, weight_bytes = whole.bands.total, _weight_bytes(whole)
    others = math.prod(whole.bands.shape) * shape.groups
    # A band shares L2 with the weights if they fit; if not, each band streams them, so bands are long.
    budget = max(l2 * 3 // 4 - weight_bytes, l2 // 4) if weight_bytes < l2 else l2
    per_item = _band_bytes(_plan(job, sizes, total, 1), 4 * job.target.lanes) if not whole.staged else 0
    per_item = per_item or math.prod(whole.points) * (whole.inputs + 4 * job.target.lanes) * 4
    length = max(budget // per_item, 12 if weight_bytes < l2 else 24)
    candidates = []
    for count in ladder(ceil_div(total, length), 2 * ceil_div(total, length)):
        tile = tiles.best_tile(job, ceil_div(total, count))
        blocks = ceil_div(shape.outputs, tiles.tile_of(job, tile).channels)
        work = gemm.split_work(job, count, others, blocks, weight_bytes > l2)
        candidates.append(
            {
                **dict(zip(_size_knobs(shape), sizes, strict=True)),
                **tiles.best_tile(job, ceil_div(total, work["bands"])),
                **work,
                "unroll": tiles.usual_unroll(job),
                "prefetch": gemm.PREFETCH_DISTANCES[-1] if weight_bytes > l2 // 2 else 0,
            }
        )
    return min(candidates, key=lambda config: _cycles(job, config))


def _cycles(job: Job, config: Config) -> float:
    """Estimated time of all cores together, for one group of one image."""
    shape, plan = job.geometry, _plan(job, _sizes(job, config), config["bands"], config["pixels"])
    points, weight_bytes, total = math.prod(plan.points), _weight_bytes(plan), 0.0
    streaming = 0.0
    if weight_bytes > job.machine.l2:
        streaming = weight_bytes / (
            L3_BYTES_PER_CYCLE if weight_bytes <= LAST_CACHE_SHARE else MEMORY_BYTES_PER_CYCLE
        )
    for count, items in pieces(plan.bands.total, plan.bands.length):
        products = tiles.step_cycles(job, config, items) * points * (shape.inputs / plan.arithmetic.depth + 2)
        vectors = plan.inputs / plan.input_lanes + ceil_div(shape.outputs, job.target.lanes)
        total += count * (max(products, streaming) + items * points * vectors * (1.5 + shape.rank))
    return total * math.prod(plan.bands.shape[:-1])


def _define(conv: Convolution, plan: Plan, tile: tiles.Tile, blocks: int) -> None:
    shape, bands, arithmetic, rank = plan.geometry, plan.bands, plan.arithmetic, plan.geometry.rank
    tasks: Any = (conv.run.batch, *bands.shape, shape.groups)
    lead, width, steps = len(tasks), tile.channels, ceil_div(shape.inputs, arithmetic.depth)
    weights = _define_weights(conv, plan, tile, blocks)
    staged = gemm.stage_band(conv, bands, stage_pixels, plan.inputs, shape.inputs) if plan.staged else None

    def patch(*index: Expr) -> Expr:
        (image, *band, group), (item, *points, channel) = index[:lead], index[lead:]
        position = [
            first * axis.stride + point * axis.dilation - axis.before
            for axis, first, point in zip(shape.axes, plan.origin(band, item), points, strict=True)
        ]
        if staged:
            local = [at - start for at, start in zip(position, bands.corner(band), strict=True)]
            return where(bands.exists(band, item), staged(index[:lead], channel, local))
        inside = [*bands.exists(band, item), *conv.x.holds(position), channel < shape.inputs]
        return conv.input(image, group * shape.inputs + channel, position, inside)

    patches = te.compute((*tasks, bands.length, *plan.points, plan.inputs), patch, "patch")
    spectra = winograd.transform(patches, [t.input for t in plan.transforms], range(rank)[::-1], "input")
    transformed = te.compute(
        (*tasks, *plan.points, bands.length, plan.inputs),
        lambda *i: spectra(*i[:lead], i[-2], *i[lead:-2], i[-1]),
        "transformed",
    )
    step, within = reduce_axes("k", (steps, arithmetic.depth))

    def product(*index: Expr) -> Expr:
        *outer, item, channel = index
        x = transformed(*outer, item, opaque(step * arithmetic.depth + within))
        w = weights(outer[lead - 1], channel // width, *outer[lead:], step, channel % width, within)
        return te.sum(arithmetic.product(x, w), [step, within])

    sums = te.compute((*tasks, *plan.points, bands.length, blocks * width), product, "sums")

    def kept(*index: Expr) -> Expr:
        task, (item, *points, channel) = index[:lead], index[lead:]
        wanted = [*bands.exists(task[1:-1], item), channel // tile.lanes * tile.lanes < shape.outputs]
        return where(wanted, sums(*task, *points, item, channel))

    products = te.compute((*tasks, bands.length, *plan.points, blocks * width), kept, "products")
    outputs = winograd.transform(products, [t.output for t in plan.transforms], range(rank), "output")

    def element(*index: Expr) -> Element:
        (image, *band, group), (item, *within, channel) = index[:lead], index[lead:]
        position, conditions = [], [*bands.exists(band, item), channel < shape.outputs]
        for axis, size, first, i in zip(shape.axes, plan.sizes, plan.origin(band, item), within, strict=True):
            position.append(first + i * axis.dilation)
            conditions += [position[-1] < axis.out] * bool(size > 1 and axis.out % (size * axis.dilation))
        return Element(image, group * shape.outputs + channel, position, conditions)

    doublings = sum(size > 1 for size in plan.sizes) * shape.quantized
    conv.write(outputs.shape[1:], lambda *i: outputs(*i) >> doublings if doublings else outputs(*i), element)


def _define_weights(conv: Convolution, plan: Plan, tile: tiles.Tile, blocks: int) -> te.Tensor:
    """Integer weights are doubled along each transformed axis, which clears the halves of F(2, 3)."""
    shape, depth, width = plan.geometry, plan.arithmetic.depth, tile.channels
    steps = ceil_div(shape.inputs, depth)
    filters = te.compute(
        (shape.groups, blocks, steps, depth, *shape.kernel, width),
        lambda group, block, step, within, *i: conv.weight(
            group, block * width + i[-1], step * depth + within, i[:-1]
        ),
        "patch",
    )
    matrices = [
        t.weight.scaled(2 if shape.quantized and size > 1 else 1)
        for t, size in zip(plan.transforms, plan.sizes, strict=True)
    ]
    spectra = winograd.transform(filters, matrices, range(shape.rank)[::-1], "filter")

    def packed(group: Expr, block: Expr, *index: Expr) -> Expr:
        *points, step, lane, within = index
        return spectra(group, block, step, within, *points, lane).astype(plan.arithmetic.w)

    return conv.packed(
        te.compute((shape.groups, blocks, *plan.points, steps, width, depth), packed, "weights")
    )


def _transform_in_registers(
    sch: Schedule, name: str, axes: Any, within: Sequence[Loop], tile: Loop, lanes: int
) -> None:
    """Place the stages of a transform, the last one first. A volume goes through registers plane by plane."""
    rank, at = len(within), within[0] if len(within) == 3 else tile
    for axis in axes:
        is_across_planes = rank == 3 and axis == 0
        _unroll_stage(sch, f"{name}{axis}", tile if is_across_planes else at, rank, axis, is_across_planes)


def _unroll_stage(sch: Schedule, stage: str, at: Loop, rank: int, axis: int, rolls_one: bool) -> list[Loop]:
    *points, lane = rewrites.compute_at(sch, stage, at, local=True)[-rank - 1 :]
    ordered = [*points[:axis], *points[axis + 1 :], points[axis]]
    sch.reorder(*ordered, lane)
    rewrites.unroll(sch, *ordered[rolls_one:])
    sch.vectorize(lane)
    return ordered


def _multiply(sch: Schedule, block: Loop, tile: tiles.Tile, config: Config, rank: int) -> None:
    """One matrix product for each point: the band's tiles by a block of output channels."""
    item, *points, channel = rewrites.compute_at(sch, "products", block)[-rank - 2 :]
    strip, pixel = rewrites.split(sch, item, tile.pixels)
    vector, lane = rewrites.split(sch, channel, tile.lanes)
    sch.reorder(*points, strip, pixel, vector, lane)
    rewrites.specialize(sch, strip)
    inner = rewrites.compute_at(sch, "sums", strip, local=True)[-4:]
    hot = tiles.multiply_tile(sch, "sums", [], inner, tile, config["unroll"])
    rewrites.prefetch(sch, hot, "weights", config["prefetch"])
    rewrites.unroll(sch, pixel, vector)
    sch.vectorize(lane)
    rewrites.avoid_set_conflicts(sch, "products", -rank - 2)


def _transform_input(sch: Schedule, task: Loop, plan: Plan) -> None:
    rank = plan.geometry.rank
    *points, item, channel = rewrites.compute_at(sch, "transformed", task)[-rank - 2 :]
    vector, lane = rewrites.split(sch, channel, plan.input_lanes)
    sch.reorder(item, vector, *points[1:], points[0], lane)
    if rank == 3:  # each plane is transformed in registers; the transform across planes ends in the store
        sch.compute_inline(sch.get_sblock("input0"))
        plane = _unroll_stage(sch, "input1", vector, rank, 1, True)[0]
        del points[1]
    else:
        plane = vector
        _unroll_stage(sch, "input0", vector, rank, 0, False)
    if rank > 1:
        _unroll_stage(sch, f"input{rank - 1}", plane, rank, rank - 1, False)
    _unroll_stage(sch, "patch", plane, rank, rank - 1, False)
    rewrites.unroll(sch, *points)
    sch.vectorize(lane)
    rewrites.specialize(sch, plane, on=hints.INTERIOR)
    rewrites.avoid_set_conflicts(sch, "transformed", -3)


def _schedule_pack(conv: Convolution, tile: tiles.Tile) -> Schedule:
    sch, rank = rewrites.start(conv.pack), conv.geometry.rank
    group, block, *points, step, channel, depth = rewrites.loops_of(sch, "weights")
    vector, lane = rewrites.split(sch, channel, tile.lanes)
    sch.reorder(group, block, vector, step, depth, *points, lane)
    rewrites.parallelize(sch, group, block, vector)
    for axis in range(rank):
        _unroll_stage(sch, f"filter{axis}", depth, rank, axis, rank > 1)
    rewrites.compute_at(sch, "patch", depth, local=True)
    if conv.arithmetic.depth == 1:
        sch.vectorize(lane)
    return sch

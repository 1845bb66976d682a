"""The weight gradient by Winograd: x and dy are both transformed, and the long sum runs over tiles.

With y = A (G w * B x), the gradient is G' times the sum of (A' dy * B x). As in `split_k`, that sum is cut
into splits of chunks, here bands of one image's tiles, and the channels into sets.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tvm import te
from tvm.s_tir import Schedule

from convsmith.ops import winograd
from convsmith.ops.signature import Expr, opaque, reduce_axes, unravel, where
from convsmith.ops.weight_gradient import WeightGradient
from convsmith.schedules.algorithm import Algorithm, Config, Counts, Function, Job, Knobs, Scheduled
from convsmith.schedules.loops import loops_of, split, unroll
from convsmith.schedules.sizes import ceil_div, ladder, round_up

from . import rewrites, tiles, winograd_tiles
from .bands import Bands
from .bias_gradient import bias_gradient
from .rewrites import Loop
from .winograd_tiles import Tiling, define_spectra, schedule_spectra, size_knobs, unroll_stage
from .work import MAX_PARTIAL_BYTES, channel_blocks, split_counts, splits_for

CHUNK_TILES = 64  # enough steps for a register tile to pay for its load and store
UPDATE_STEPS = 8  # about what that load and store cost, in steps of the sum


@dataclass(frozen=True)
class Plan:
    tiling: Tiling
    bands: Bands
    tile: tiles.Tile  # its pixels are input channels
    splits: int
    sets: tuple[int, int, int]  # groups, parts of the outputs, parts of the inputs
    outputs: int  # channels in a set
    inputs: int

    @staticmethod
    def of(job: Job, config: Config) -> "Plan":
        shape, tiling = job.geometry, Tiling.of(job.geometry, config)
        tile = tiles.Tile(config["inputs"], config["vectors"], tiles.lanes_for(job))
        output_parts, blocks = channel_blocks(shape.outputs, tile.channels, config["output_parts"])
        input_parts, vectors = channel_blocks(shape.inputs, tile.lanes, config["input_parts"])
        bands, sets = (
            Bands.cut(tiling.reaches, shape.rank, config["bands"], 1),
            (shape.groups, output_parts, input_parts),
        )
        return Plan(tiling, bands, tile, config["splits"], sets, blocks * tile.channels, vectors * tile.lanes)

    @property
    def set_bytes(self) -> int:
        return 4 * self.tiling.count * self.inputs * self.outputs

    @property
    def chunk_bytes(self) -> int:
        return 4 * self.tiling.count * self.bands.length * (self.inputs + self.outputs)


class WinogradGradient(Algorithm):
    name = "winograd"
    directions = ("backward_weight",)

    def refusal(self, job: Job) -> str | None:
        if not job.geometry.layout.channels_last:
            return "the layout is not channels-last"
        return winograd_tiles.refusal(job) or self.conflict(job, self.default(job))

    def is_preferred(self, job: Job) -> bool:
        shape = job.geometry
        direct = (
            tiles.step_cycles(job, tiles.best_tile(job, shape.inputs), shape.inputs)
            * shape.taps
            * math.prod(shape.out)
        )
        return shape.inputs >= job.target.lanes and _cycles(job, self.default(job)) < 0.9 * direct

    def knobs(self, job: Job) -> Knobs:
        shape, tile = job.geometry, tiles.tile_knobs(job, job.geometry.inputs)
        return {
            **size_knobs(shape),
            "inputs": tile["pixels"],
            "vectors": tile["vectors"],
            "output_parts": Counts(ladder(1, ceil_div(shape.outputs, 2 * job.target.lanes))),
            "input_parts": Counts(ladder(1, ceil_div(shape.inputs, 2 * job.target.lanes))),
            "bands": Counts(ladder(1, math.prod(shape.out) // 64)),
            "splits": split_counts(job),
        }

    def default(self, job: Job) -> Config:
        return min(
            (_default_for(job, tiling) for tiling in Tiling.every(job.geometry)),
            key=lambda c: _cycles(job, c),
        )

    def conflict(self, job: Job, config: Config) -> str | None:
        plan = Plan.of(job, config)
        partial_bytes = plan.set_bytes * (plan.splits * math.prod(plan.sets) if plan.splits > 1 else 1)
        if max(partial_bytes, 4 * plan.chunk_bytes) > MAX_PARTIAL_BYTES:
            return "the partial sums or a chunk are too large"
        return plan.tiling.fault or tiles.tile_conflict(
            job, {"pixels": config["inputs"], "vectors": config["vectors"]}
        )

    def schedule(self, job: Job, config: Config) -> Scheduled:
        gradient, plan, rank = WeightGradient(job.problem), Plan.of(job, config), job.geometry.rank
        _define_result(gradient, plan, _define_partial(gradient, plan))

        sch = rewrites.start(gradient.run)
        *sets, vector, block, column, lane = loops_of(sch, "result")
        strip, column = split(sch, column, plan.tile.lanes)
        rewrites.parallelize(sch, *sets, *[vector, block] * (plan.splits > 1))
        _transform_back(sch, block, rank)
        if plan.splits == 1:  # a set is finished while it is still in cache
            rewrites.compute_at(sch, "partial", sets[-1])
        _sum_chunks(sch, plan, rank)
        rewrites.specialize(sch, strip)
        rewrites.store_transposed(sch, column, lane)
        return Scheduled({"run": Function(gradient.run, sch), "bias": bias_gradient(job)})


def _default_for(job: Job, tiling: Tiling) -> Config:
    best, total = (
        tiles.best_tile(job, job.geometry.inputs),
        math.prod(reach.items for reach in tiling.reaches),
    )
    config = tiling.config | {
        "inputs": best["pixels"],
        "vectors": best["vectors"],
        "output_parts": 1,
        "input_parts": 1,
    }
    config |= {"bands": ceil_div(total, CHUNK_TILES), "splits": 1}
    # Each cut transforms the other operand again, so sets are cut only until their sums about fit L2.
    while (plan := Plan.of(job, config)).set_bytes > job.machine.l2 * 5 // 4:
        if plan.outputs == plan.tile.channels and plan.inputs == plan.tile.lanes:
            break
        cuts_outputs = plan.outputs > plan.tile.channels and (
            plan.outputs >= plan.inputs or plan.inputs == plan.tile.lanes
        )
        config["output_parts" if cuts_outputs else "input_parts"] *= 2
    splits = splits_for(job, math.prod(plan.sets))
    return config | {"splits": splits, "bands": round_up(config["bands"], splits)}


def _cycles(job: Job, config: Config) -> float:
    """Estimated time of all cores together, for one group of one image, as if that were the whole batch."""
    shape, plan = job.geometry, Plan.of(job, config)
    step = tiles.step_cycles(job, {"pixels": config["inputs"], "vectors": config["vectors"]}, shape.inputs)
    steps = plan.tiling.count * plan.bands.shape[-1] * (plan.bands.length + UPDATE_STEPS)
    vectors = plan.sets[1] * plan.sets[2] * (plan.inputs + plan.outputs) / plan.tile.lanes
    finish = plan.splits * shape.inputs * shape.outputs / plan.tile.lanes
    return steps * step + plan.tiling.transform_cycles(plan.bands.total * vectors + finish)


def _define_partial(gradient: WeightGradient, plan: Plan) -> te.Tensor:
    """As `[split, *set, *point, input, output]`."""
    shape, tiling, bands, batch = gradient.geometry, plan.tiling, plan.bands, gradient.problem.batch
    each = max(ceil_div(batch * bands.shape[-1], plan.splits), 1)
    tasks = (plan.splits, *plan.sets, each)

    def locate(task: Sequence[Expr], item: Expr) -> tuple[Expr, list[Expr], list[Expr]]:
        image, *band = unravel(task[0] * each + task[-1], (batch, *bands.shape))
        return image, bands.coordinates(band, item), [image < batch, *bands.exists(band, item)]

    def read_x(task: Sequence[Expr], item: Expr, point: Sequence[Expr], channel: Expr) -> Expr:
        (image, tile, exists), channel = locate(task, item), task[3] * plan.inputs + channel
        position = tiling.inputs(tile, point)
        inside = [*exists, channel < shape.inputs, *gradient.x.holds(position)]
        return where(inside, gradient.x.at(image, task[1] * shape.inputs + channel, position))

    def read_dy(task: Sequence[Expr], item: Expr, within: Sequence[Expr], channel: Expr) -> Expr:
        (image, tile, exists), channel = locate(task, item), task[2] * plan.outputs + channel
        position = tiling.outputs(tile, within)
        inside = [*exists, channel < shape.outputs, *tiling.exist(position)]
        return where(inside, gradient.dy.at(image, task[1] * shape.outputs + channel, position))

    x = define_spectra("x_spectra", tasks, bands, [t.input for t in tiling.transforms], plan.inputs, read_x)
    dy = define_spectra(
        "dy_spectra", tasks, bands, [t.output.transposed() for t in tiling.transforms], plan.outputs, read_dy
    )
    item, _ = over_tiles = reduce_axes("k", (bands.length, 1))

    def tile_sums(*index: Expr) -> Expr:
        *outer, input, output = index
        wanted = [
            input < min(plan.inputs, shape.inputs),
            output // plan.tile.lanes * plan.tile.lanes < shape.outputs,
        ]
        return te.sum(where(wanted, x(*outer, item, opaque(input))) * dy(*outer, item, output), over_tiles)

    per_set = (*tiling.points, round_up(plan.inputs, plan.tile.pixels), plan.outputs)
    sums, (chunk,) = te.compute((*tasks, *per_set), tile_sums, "sums"), reduce_axes("chunk", [each])
    return te.compute(
        (*tasks[:-1], *per_set), lambda *i: te.sum(sums(*i[:4], chunk, *i[4:]), chunk), "partial"
    )


def _define_result(gradient: WeightGradient, plan: Plan, partial: te.Tensor) -> None:
    """A block of as many inputs as there are lanes fills whole vectors of the result's rows."""
    shape, lanes, (split,) = gradient.geometry, plan.tile.lanes, reduce_axes("split", [plan.splits])
    blocks = (*plan.sets, plan.outputs // lanes, plan.inputs // lanes)

    def add_splits(*index: Expr) -> Expr:
        which, (vector, block, input, *point, lane) = index[:3], index[3:]
        return te.sum(
            partial(split, *which, *map(opaque, (*point, block * lanes + input, vector * lanes + lane))),
            split,
        )

    total = te.compute((*blocks, lanes, *plan.tiling.points, lanes), add_splits, "total")
    matrices = [t.weight.transposed(reverse=gradient.problem.flip) for t in plan.tiling.transforms]
    taps = winograd.transform(total, matrices, range(shape.rank), "taps")

    def place(
        group: Expr, output_part: Expr, input_part: Expr, *index: Expr
    ) -> tuple[Sequence[Expr], Sequence[Expr]]:
        vector, block, column, lane = index
        output = output_part * plan.outputs + vector * lanes + lane
        at = (input_part * plan.inputs + block * lanes) * shape.taps + column
        return (group * shape.outputs + output, at), [output < shape.outputs, at < shape.inputs * shape.taps]

    def value(*index: Expr) -> Expr:
        return taps(*index[:-2], *map(opaque, unravel(index[-2], (lanes, *shape.kernel))), index[-1])

    gradient.write((*blocks, lanes * shape.taps, lanes), value, place)


def _transform_back(sch: Schedule, block: Loop, rank: int) -> None:
    last = f"taps{rank - 1}"
    unroll_stage(sch, last, block, rank, rank - 1, rolls_one=rank == 3)
    input = loops_of(sch, last)[-rank - 2]
    for axis in reversed(range(rank - 1)):
        unroll_stage(sch, f"taps{axis}", input, rank, axis, rolls_one=rank == 3)
    *points, lane, split = rewrites.compute_at(sch, "total", input, local=True)[-rank - 2 :]
    sch.reorder(*points[:-1], split, points[-1], lane)
    sch.unroll(points[-1])
    sch.vectorize(lane)
    sch.decompose_reduction(sch.get_sblock("total"), split)


def _sum_chunks(sch: Schedule, plan: Plan, rank: int) -> None:
    loops, tile = loops_of(sch, "partial"), plan.tile
    tasks, (*points, input, output, chunk) = loops[: -rank - 3], loops[-rank - 3 :]
    strip, pixel = split(sch, input, tile.pixels)
    block, vector, lane = split(sch, output, tile.vectors, tile.lanes)
    sch.reorder(chunk, *points, block, strip, pixel, vector, lane)
    if plan.splits > 1:
        rewrites.parallelize(sch, *tasks)
    rewrites.specialize(sch, block, strip)
    tiles.multiply_tile(sch, "sums", [], rewrites.compute_at(sch, "sums", strip, local=True)[-4:], tile, 2)
    for name in ("x_spectra", "dy_spectra"):
        schedule_spectra(sch, name, chunk, rank, tile.lanes)
    unroll(sch, pixel, vector)
    sch.vectorize(lane)
    sch.decompose_reduction(sch.get_sblock("partial"), chunk)

"""The weight gradient by Winograd: x and dy are both transformed, and the long sum runs over tiles.

With y = A (G w * B x), the gradient is G' times the sum of (A' dy * B x). As in `split_k`, that sum is cut
into splits of chunks, here bands of one image's tiles, and the channels into sets. Where `gradient_guard`
finds the operands too uneven for that, the call takes the direct method.

    for split, set of channels:    tasks
        for chunk:
            transform its tiles of x and of dy
            for point, block of outputs, strip of inputs:
                for tile:
                    accumulators[inputs, vectors] += x_spectra[input] * dy_spectra[vector]
                partial += sums
    for set, vector, block of inputs:    tasks
        add up the splits, transform back, transpose, apply the epilogue, and store

Each set transforms its operands anew, and each split has all the points' sums. So for wide layers the threads
share one chunk of `depth` tiles at a time instead, and its transforms and its products are phases.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from tvm import te
from tvm.s_tir import Schedule

from convsmith.core.elements import SUM_BYTES
from convsmith.ops import winograd
from convsmith.ops.branching import either
from convsmith.ops.signature import ROUNDS, Place
from convsmith.ops.stages import Expr, flat, live, opaque, reduction, stage, total, unravel, where
from convsmith.ops.weight_gradient import WeightGradient, live_batch
from convsmith.schedules.algorithm import Algorithm, Config, Counts, Features, Job, Knobs, Scheduled
from convsmith.schedules.blocks import even_share
from convsmith.schedules.loops import loops_of, split, unroll
from convsmith.schedules.sizes import ceil_div, ladder, round_up

from . import rewrites, tiles, winograd_tiles
from .bands import Bands
from .costs import Costs, image_bytes, waste
from .dense_gradient import DenseGradient, step_cycles
from .dynamic_bands import Runs
from .general_gradient import GeneralGradient
from .gradient_guard import VERDICT, gradient_guard
from .rewrites import Loop
from .winograd_tiles import Tiling, define_spectra, schedule_spectra, size_knobs, unroll_stage
from .work import HALVES, MAX_PARTIAL_BYTES, channel_blocks, split_counts, splits_for

CHUNK_TILES = 64  # enough steps for a register tile to pay for its load and store
DEPTHS, LEAST_SHARED, SHARED_BYTES = (0, 64, 96, 128, 192, 256, 384), 8, 5 << 20  # tiles; vectors
GUARD_CYCLES = 8  # for each vector of a pixel, and three times that for the pixel
UPDATE_STEPS = 8  # about what that load and store cost, in steps of the sum


@dataclass(frozen=True)
class TileSums:
    """How the sum over all tiles, and the channels, are cut."""

    tiling: Tiling
    bands: Bands
    tile: tiles.Tile  # its pixels are input channels
    splits: int
    sets: tuple[int, int, int]  # groups, parts of the outputs, parts of the inputs
    outputs: int  # channels in a set
    inputs: int
    depth: int  # the tiles of a chunk that all threads share, or 0 if a chunk is a band of one image

    @staticmethod
    def of(job: Job, config: Config) -> "TileSums":
        shape, tiling = job.geometry, Tiling.of(job.geometry, config)
        tile = tiles.Tile(config["inputs"], config["vectors"], tiles.lanes_for(job))
        output_parts, blocks = channel_blocks(shape.outputs, tile.channels, config["output_parts"])
        input_parts, vectors = channel_blocks(shape.inputs, tile.lanes, config["input_parts"])
        bands, sets = (
            Bands.cut(tiling.reaches, shape.rank, config["bands"], 1),
            (shape.groups, output_parts, input_parts),
        )
        depth = config["depth"] and even_share(max(job.problem.batch, 1) * bands.total, config["depth"], 2)
        return TileSums(
            tiling, bands, tile, config["splits"], sets, blocks * tile.channels, vectors * tile.lanes, depth
        )

    @property
    def length(self) -> int:
        """The tiles in a chunk."""
        return self.depth or self.bands.length

    @property
    def set_bytes(self) -> int:
        return SUM_BYTES * self.tiling.count * self.inputs * self.outputs

    @property
    def chunk_bytes(self) -> int:
        return SUM_BYTES * self.tiling.count * self.length * (self.inputs + self.outputs)


class WinogradGradient(Algorithm):
    name = "winograd"
    directions = ("backward_weight",)
    later_knobs: ClassVar[Config] = {"depth": 0}

    def refusal(self, job: Job) -> str | None:
        if not job.geometry.layout.channels_last:
            return "the layout is not channels-last"
        return winograd_tiles.refusal(job) or self.conflict(job, self.default(job))

    def is_preferred(self, job: Job) -> bool:
        shape = job.geometry
        step = min(step_cycles(job), step_cycles(job.with_channels(shape.outputs, shape.inputs)))
        vectors = ceil_div(shape.inputs, job.target.lanes) + ceil_div(shape.outputs, job.target.lanes)
        gain = (0.9 * step * shape.taps - GUARD_CYCLES * (vectors + 3)) * math.prod(shape.out)
        return shape.inputs >= job.target.lanes and _cycles(job, self.default(job)) < gain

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
            "depth": DEPTHS,
        }

    def default(self, job: Job) -> Config:
        return min(
            (_default_for(job, tiling) for tiling in Tiling.every(job.geometry)),
            key=lambda c: _cycles(job, c),
        )

    def conflict(self, job: Job, config: Config) -> str | None:
        cuts = TileSums.of(job, config)
        if cuts.depth and max(cuts.splits, *cuts.sets[1:], config["bands"]) > 1:
            return "a shared chunk can't be cut"
        partial_bytes = cuts.set_bytes * (
            cuts.splits * math.prod(cuts.sets) if cuts.splits > 1 or cuts.depth else 1
        )
        if max(partial_bytes, 4 * cuts.chunk_bytes) > MAX_PARTIAL_BYTES:
            return "the partial sums or a chunk are too large"
        return cuts.tiling.fault or tiles.tile_conflict(
            job, {"pixels": config["inputs"], "vectors": config["vectors"]}
        )

    def features(self, job: Job, config: Config) -> Features:
        shape, cuts, batch = job.geometry, TileSums.of(job, config), job.problem.batch or 1
        sets, chunks, (x, dy) = math.prod(cuts.sets), batch * cuts.bands.shape[-1], image_bytes(job)
        kept, tile = cuts.set_bytes + cuts.chunk_bytes, cuts.tile
        passes = 2 * cuts.splits + chunks * (kept > job.machine.l2)  # over the partial sums
        edges = zip(shape.out, cuts.tiling.out, strict=True)
        return Costs(
            cycles=_cycles(job, config) * batch * shape.groups,
            near_bytes=cuts.chunk_bytes / cuts.tiling.count,
            task_bytes=kept,
            l2_traffic=sets * chunks * (kept + cuts.set_bytes),
            far_traffic=x * cuts.sets[1] + dy * cuts.sets[2] + sets * cuts.set_bytes * passes,
            copies=sets * chunks * cuts.chunk_bytes,
            accumulators=tile.pixels * tile.vectors,
            registers=(tile.pixels + 1) * tile.vectors + 1,
            steps=cuts.length,
            tails=waste((shape.inputs, tile.pixels), (shape.outputs, tile.channels), *edges),
            tasks=sets * chunks / ceil_div(chunks, cuts.splits),
        ).features(job)

    def schedule(self, job: Job, config: Config) -> Scheduled:
        gradient, cuts = WeightGradient(job.problem), TileSums.of(job, config)
        cuts = replace(cuts, bands=Runs.like(cuts.bands, 1, cuts.splits))
        _define_result(gradient, cuts, _define_partial(gradient, cuts))

        sch = rewrites.start(gradient.run)
        result = loops_of(sch, "result")
        strip, column = split(sch, result.column, cuts.tile.lanes)
        rewrites.parallelize(
            sch, *result.sets, *[result.vector, result.block] * bool(cuts.splits > 1 or cuts.depth)
        )
        _transform_back(sch, result.block, job.geometry.rank)
        if cuts.splits == 1 and not cuts.depth:  # a set is finished while it is still in cache
            rewrites.compute_at(sch, "partial", result.sets[-1])
        _sum_chunks(sch, cuts)
        rewrites.specialize(sch, strip)
        rewrites.store_transposed(sch, column, result.lane)
        direct = next(each for each in (DenseGradient(), GeneralGradient()) if not each.refusal(job))
        # The fallback is planned for one image, so that it adds the same workspace at every batch.
        usual = direct.default(replace(job, problem=job.problem._with(batch=1)))
        functions = direct.schedule(job, direct.default(job) | usual).functions
        run = either(gradient_guard(job, cuts.tiling), VERDICT, gradient.run.finish(sch), functions["run"])
        return Scheduled(functions | {"run": run})


def _default_for(job: Job, tiling: Tiling) -> Config:
    best, count = (
        tiles.best_tile(job, job.geometry.inputs),
        math.prod(reach.items for reach in tiling.reaches),
    )
    config = tiling.config | {
        "inputs": best["pixels"],
        "vectors": best["vectors"],
        "output_parts": 1,
        "input_parts": 1,
    }
    config |= {"bands": ceil_div(count, CHUNK_TILES), "splits": 1, "depth": 0}
    tile_bytes = SUM_BYTES * tiling.count * job.geometry.groups * (job.geometry.inputs + job.geometry.outputs)
    if min(job.geometry.inputs, job.geometry.outputs) >= LEAST_SHARED * job.target.lanes:
        fitting = [depth for depth in DEPTHS if depth * tile_bytes <= SHARED_BYTES]
        return config | {"bands": 1, "depth": max(*fitting, DEPTHS[1])}
    # Each cut transforms the other operand again, so sets are cut only until their sums about fit L2.
    while (cuts := TileSums.of(job, config)).set_bytes > job.machine.l2 * 5 // 4:
        if cuts.outputs == cuts.tile.channels and cuts.inputs == cuts.tile.lanes:
            break
        cuts_outputs = cuts.outputs > cuts.tile.channels and (
            cuts.outputs >= cuts.inputs or cuts.inputs == cuts.tile.lanes
        )
        config["output_parts" if cuts_outputs else "input_parts"] *= 2
    splits = splits_for(job, math.prod(cuts.sets), cuts.set_bytes, ceil_div(math.prod(tiling.out), 2))
    return config | {"splits": splits, "bands": round_up(config["bands"], min(splits, HALVES))}


def _cycles(job: Job, config: Config) -> float:
    """Estimated time of all cores together, for one group of one image, as if that were the whole batch."""
    shape, cuts = job.geometry, TileSums.of(job, config)
    step = tiles.step_cycles(job, {"pixels": config["inputs"], "vectors": config["vectors"]}, shape.inputs)
    chunks = cuts.bands.total / cuts.depth if cuts.depth else cuts.bands.shape[-1]
    steps = cuts.tiling.count * chunks * (cuts.length + UPDATE_STEPS)
    vectors = cuts.sets[1] * cuts.sets[2] * (cuts.inputs + cuts.outputs) / cuts.tile.lanes
    finish = cuts.splits * shape.inputs * shape.outputs / cuts.tile.lanes
    return steps * step + cuts.tiling.transform_cycles(cuts.bands.total * vectors + finish)


def _define_partial(gradient: WeightGradient, cuts: TileSums) -> te.Tensor:
    """Defines the partial sums, with the axes `[split, *set, *point, input, output]`."""
    shape, tiling, bands, batch = gradient.geometry, cuts.tiling, cuts.bands, live_batch(gradient.problem)
    grid = [batch or 1, *(reach.live for reach in tiling.reaches)]
    each = (
        ceil_div(math.prod(grid), cuts.depth)
        if cuts.depth
        else ceil_div(batch * bands.shape[-1], cuts.splits) or 1
    )
    tasks = (cuts.splits, *cuts.sets, each)

    def locate(task: Sequence[Expr], item: Expr) -> tuple[Expr, list[Expr], list[Expr]]:
        if cuts.depth:
            image, *tile = unravel(task[-1] * cuts.depth + item, grid)
            return image, tile, [image < live(batch)]
        image, *band = unravel(task[0] * live(each) + task[-1], (batch, *bands.shape))
        return image, bands.coordinates(band, item), [image < live(batch), *bands.exists(band, item)]

    def read_x(task: Sequence[Expr], item: Expr, point: Sequence[Expr], channel: Expr) -> Expr:
        (image, tile, exists), channel = locate(task, item), task[3] * cuts.inputs + channel
        position = tiling.inputs(tile, point)
        inside = [*exists, channel < shape.inputs, *gradient.x.holds(position)]
        return where(
            inside, gradient.x.at(image, task[1] * shape.inputs + channel, position).astype("float32")
        )

    def read_dy(task: Sequence[Expr], item: Expr, within: Sequence[Expr], channel: Expr) -> Expr:
        (image, tile, exists), channel = locate(task, item), task[2] * cuts.outputs + channel
        position = tiling.outputs(tile, within)
        inside = [*exists, channel < shape.outputs, *tiling.exist(position)]
        return where(
            inside, gradient.dy.at(image, task[1] * shape.outputs + channel, position).astype("float32")
        )

    def wanted(task: Sequence[Expr], item: Expr) -> list[Expr]:
        return locate(task, item)[-1] if shape.is_dynamic and not cuts.depth else []

    of_x, of_dy = zip(*((t.input, t.output.transposed()) for t in tiling.transforms), strict=True)
    x = define_spectra("x_spectra", tasks, cuts.length, of_x, cuts.inputs, read_x, wanted)
    dy = define_spectra("dy_spectra", tasks, cuts.length, of_dy, cuts.outputs, read_dy, wanted)
    k = reduction(step=cuts.length, depth=1)

    def tile_sums(task: list[Expr], point: list[Expr], input: Expr, output: Expr) -> Expr:
        is_due = wanted(task, k.step)
        exist = [
            input < min(cuts.inputs, shape.inputs),
            output // cuts.tile.lanes * cuts.tile.lanes < shape.outputs,
        ]
        first = where([*is_due, *exist], x(*task, *point, k.step, opaque(input)))
        return total(first * where(is_due, dy(*task, *point, k.step, output)), k)

    def over_chunks(task: list[Expr], *place: Expr) -> Expr:
        return total(accumulators(*task, chunk, *flat(*place)), [chunk])

    per_set = {
        "points": tiling.points,
        "item": round_up(cuts.inputs, cuts.tile.pixels),
        "channel": cuts.outputs,
    }
    accumulators, (chunk,) = (
        stage("accumulators", {"tasks": tasks, **per_set}, tile_sums),
        reduction(chunk=each),
    )
    return stage("partial", {"tasks": tasks[:-1], **per_set}, over_chunks)


def _define_result(gradient: WeightGradient, cuts: TileSums, partial: te.Tensor) -> None:
    """A block of as many inputs as there are lanes fills whole vectors of the result's rows."""
    shape, lanes, (split,) = gradient.geometry, cuts.tile.lanes, reduction(split=cuts.splits)
    blocks = {"sets": cuts.sets, "vector": cuts.outputs // lanes, "block": cuts.inputs // lanes}

    def add_splits(
        which: list[Expr], vector: Expr, block: Expr, input: Expr, point: list[Expr], lane: Expr
    ) -> Expr:
        place = map(opaque, (*point, block * lanes + input, vector * lanes + lane))
        return total(partial(split, *which, *place), [split])

    whole = stage("total", {**blocks, "item": lanes, "points": cuts.tiling.points, "lane": lanes}, add_splits)
    matrices = [t.weight.transposed(reverse=gradient.problem.flip) for t in cuts.tiling.transforms]
    taps = winograd.transform(whole, matrices, range(shape.rank), "taps")

    def place(which: list[Expr], vector: Expr, block: Expr, column: Expr, lane: Expr) -> Place:
        group, output_part, input_part = which
        output = output_part * cuts.outputs + vector * lanes + lane
        at = (input_part * cuts.inputs + block * lanes) * shape.taps + column
        return (group * shape.outputs + output, at), [output < shape.outputs, at < shape.inputs * shape.taps]

    def value(*index: Expr) -> Expr:
        *block, column, lane = index
        return taps(*block, *map(opaque, unravel(column, (lanes, *shape.kernel))), lane)

    gradient.write({**blocks, "column": lanes * shape.taps, "lane": lanes}, value, place)


def _transform_back(sch: Schedule, block: Loop, rank: int) -> None:
    input = unroll_stage(sch, f"taps{rank - 1}", block, rank - 1, rolls_one=rank == 3).item
    for axis in reversed(range(rank - 1)):
        unroll_stage(sch, f"taps{axis}", input, axis, rolls_one=rank == 3)
    whole = rewrites.compute_at(sch, "total", input, local=True)
    *rows, column = whole.points
    sch.reorder(*rows, whole.split, column, whole.lane)
    sch.unroll(column)
    sch.vectorize(whole.lane)
    sch.decompose_reduction(sch.get_sblock("total"), whole.split)


def _sum_chunks(sch: Schedule, cuts: TileSums) -> None:
    partial, tile = loops_of(sch, "partial"), cuts.tile
    strip, pixel = split(sch, partial.item, tile.pixels)
    block, vector, lane = split(sch, partial.channel, tile.vectors, tile.lanes)
    sch.reorder(partial.chunk, *partial.points, block, strip, pixel, vector, lane)
    if cuts.depth:
        sch.reorder(partial.chunk, *partial.tasks)
    elif cuts.splits > 1:
        rewrites.parallelize(sch, *partial.tasks)
    rewrites.specialize(sch, block, strip)
    tiles.multiply_tile(
        sch, "accumulators", rewrites.compute_at(sch, "accumulators", strip, local=True), [], tile, 2
    )
    for name in ("x_spectra", "dy_spectra"):
        schedule_spectra(sch, name, partial.chunk, tile.lanes, bool(cuts.depth))
    unroll(sch, pixel, vector)
    sch.vectorize(lane)
    zeros = sch.decompose_reduction(sch.get_sblock("partial"), partial.chunk)
    if cuts.depth:
        sch.annotate(partial.chunk, ROUNDS, 1)
        rewrites.share_finer(sch, *sch.get_loops(zeros)[:-3], *partial.tasks, *partial.points, block, strip)
    elif cuts.splits > 1:
        rewrites.share_finer(sch, partial.points[0], rewrites.twin_of(sch, partial.points[0], zeros))

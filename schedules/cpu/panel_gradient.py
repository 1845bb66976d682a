"""The weight gradient of wide layers, as a matrix product over packed panels.

In channels-last, the pixels of a wide layer meet in a few cache sets, while a panel has them side by side.
Each element is packed once, and all tasks share the panels. So the tasks can be small, and no sum is split.

    for chunk of pixels:    rounds
        for a few pixels:    tasks
            rows[strip, pixel], columns[panel, pixel] = x and dy
        for group, block of panels, strip of rows:    tasks
            for panel, pixel:
                accumulators[rows, vectors] += rows[strip, pixel] * columns[panel, pixel, vector]
            partial += accumulators
        in the last round, apply the epilogue, and store

With one tap, the columns are the inputs, so a tile lies as the result does and is stored from its registers.
With more, they are the outputs, and a phase of its own transposes the result.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from convsmith.core.elements import SUM_BYTES
from convsmith.ops.loop_nest import Array, LoopNest
from convsmith.ops.signature import ROUNDS
from convsmith.ops.stages import Expr, live, unravel, where
from convsmith.ops.weight_gradient import WeightGradient, live_images
from convsmith.schedules.algorithm import Algorithm, Config, Counts, Features, Job, Knobs, Scheduled
from convsmith.schedules.blocks import CASES, INTERIOR, TASK, Tile, by_vectors, even_share, product
from convsmith.schedules.sizes import ceil_div, power_of_two_at_least

from . import tiles
from .bias_gradient import bias_gradient
from .costs import Costs, image_bytes, waste
from .winograd_gradient import WinogradGradient
from .work import MAX_PARTIAL_BYTES

DEPTHS, LEAST_COLUMNS = (128, 256, 512, 768, 1024), 128
LEAST_REUSE, LEAST_PIXELS = 10, 256
PIXELS = 4  # that are packed together, and the unrolling of the product


class _Cut(NamedTuple):
    """The sizes of one group's product, and of its pieces."""

    rows: int
    columns: int
    tile: Tile
    width: int  # of a block of panels
    depth: int  # the pixels of a chunk

    @staticmethod
    def of(job: Job, config: Config) -> "_Cut":
        (rows, columns), tile = _sides(job), tiles.tile_of(_as_product(job), config)
        width = even_share(columns, config["columns"], tile.channels)
        return _Cut(rows, columns, tile, width, even_share(_positions(job), config["depth"], PIXELS))

    @property
    def strips(self) -> int:
        return ceil_div(self.rows, self.tile.pixels)

    @property
    def blocks(self) -> int:
        return ceil_div(self.columns, self.width)


class PanelGradient(Algorithm):
    name = "panels"
    directions = ("backward_weight",)

    def refusal(self, job: Job) -> str | None:
        if not job.geometry.layout.channels_last:
            return "the layout is not channels-last"
        return self.conflict(job, self.default(job))

    def is_preferred(self, job: Job) -> bool:
        """Each packed element must serve enough multiplies, and each tile's store enough pixels."""
        rows, columns = _sides(job)
        is_large = rows * columns >= LEAST_REUSE * job.target.lanes * (rows + columns)
        return is_large and _positions(job) >= LEAST_PIXELS and not WinogradGradient().claims(job)

    def knobs(self, job: Job) -> Knobs:
        tile = tiles.tile_knobs(_as_product(job), _sides(job)[0])
        return {**tile, "columns": Counts((48, 96, 192, 384)), "depth": DEPTHS}

    def default(self, job: Job) -> Config:
        """A block of panels takes half of L2. Its chunk is deep, since the threads meet twice for each."""
        tile, room = tiles.best_tile(_as_product(job), _sides(job)[0]), job.machine.l2 // (2 * SUM_BYTES)
        depth = max(each for each in DEPTHS if each * LEAST_COLUMNS <= room or each == DEPTHS[0])
        return tile | {"columns": room // min(depth, max(_positions(job), DEPTHS[2])), "depth": depth}

    def conflict(self, job: Job, config: Config) -> str | None:
        (rows, columns), groups = _sides(job), job.geometry.groups
        if groups * (rows * columns + 2 * config["depth"] * (rows + columns)) * SUM_BYTES > MAX_PARTIAL_BYTES:
            return "the panels or the partial sums are too large"
        return tiles.tile_conflict(job, config)

    def features(self, job: Job, config: Config) -> Features:
        cut, groups, positions = _Cut.of(job, config), job.geometry.groups, _positions(job)
        chunks, result = ceil_div(positions, cut.depth), groups * cut.rows * cut.columns * SUM_BYTES
        packed = groups * positions * (cut.rows + cut.columns) * SUM_BYTES
        return Costs(
            cycles=groups * chunks * (cut.depth + 4) * tiles.step_cycles(_as_product(job), config, cut.rows),
            near_bytes=cut.depth * (cut.tile.pixels + cut.tile.channels) * SUM_BYTES,
            task_bytes=cut.depth * cut.width * SUM_BYTES,
            l2_traffic=result * positions / cut.tile.pixels,
            far_traffic=sum(image_bytes(job)) + packed * cut.blocks + 2 * chunks * result,
            copies=packed,
            accumulators=cut.tile.pixels * cut.tile.vectors,
            registers=tiles.registers(job, config),
            steps=cut.depth,
            tails=waste((cut.rows, cut.tile.pixels), (cut.columns, cut.tile.lanes)),
            tasks=groups * cut.blocks * cut.strips,
        ).features(job)

    def schedule(self, job: Job, config: Config) -> Scheduled:
        return Scheduled({"run": _Writer(job, config).nest.function(), "bias": bias_gradient(job)})


def _positions(job: Job) -> int:
    return max(job.problem.batch, 1) * math.prod(job.geometry.out)


def _window_runs(job: Job) -> tuple[int, int]:
    """Returns how many contiguous runs of x a window is, and how long each. A row of taps may be one."""
    shape = job.geometry
    taps = shape.kernel[-1] if shape.groups == shape.axes[-1].dilation == 1 and not job.problem.flip else 1
    return shape.taps // taps, taps * shape.inputs


def _sides(job: Job) -> tuple[int, int]:
    """Returns the rows and the columns of one group's product."""
    shape = job.geometry
    return (shape.outputs, shape.inputs) if shape.taps == 1 else (shape.taps * shape.inputs, shape.outputs)


def _as_product(job: Job) -> Job:
    return job.with_channels(*_sides(job))


class _Writer:
    def __init__(self, job: Job, config: Config) -> None:
        self._gradient = gradient = WeightGradient(job.problem, LoopNest)
        self._cut = cut = _Cut.of(job, config)
        self.nest, shape, tile = gradient.run, gradient.geometry, cut.tile
        self._runs, self._run = _window_runs(job) if shape.taps > 1 else (1, cut.rows)
        self._strips = self._runs * ceil_div(self._run, tile.pixels)  # no strip spans two runs
        self._grid = [live_images(job.problem) or 1, *(axis.live.out for axis in shape.axes)]
        self._chunks = ceil_div(math.prod(self._grid), cut.depth)
        panels, room = (
            cut.blocks * cut.width // tile.channels,
            config["depth"] + PIXELS,
        )  # against set conflicts
        strip = power_of_two_at_least(tile.pixels)
        rows = self.nest.scratch("rows", (shape.groups, self._strips, room, strip), "float32")
        columns = self.nest.scratch("columns", (shape.groups, panels, room, tile.channels), "float32")
        tiled = (
            shape.groups,
            cut.blocks,
            self._strips,
            cut.width // tile.channels,
            tile.pixels,
            tile.channels,
        )
        partial = self.nest.scratch("partial", tiled, "float32")
        with self.nest.loop("chunk", self._chunks, hints={ROUNDS: 1}) as chunk:
            self._pack(rows, columns, chunk)
            self._multiply(rows, columns, partial, chunk)
            if shape.taps > 1:
                self._transpose(partial, chunk)

    def _x(self, pixel: list[Expr], group: Expr, run: Expr, place: Expr) -> Expr:
        gradient, shape = self._gradient, self._gradient.geometry
        taps = unravel(run, shape.kernel)
        if shape.taps > self._runs:
            taps, place = (
                [*unravel(run, shape.kernel[:-1])[: shape.rank - 1], place // shape.inputs],
                place % shape.inputs,
            )
        position = gradient.input_position(pixel[1:], taps)
        value = gradient.x.at(pixel[0], group * shape.inputs + place, position).astype("float32")
        return where(gradient.x.holds(position) if shape.is_padded else [], value)

    def _dy(self, pixel: list[Expr], group: Expr, _: Expr, place: Expr) -> Expr:
        gradient = self._gradient
        return gradient.dy.at(pixel[0], group * gradient.geometry.outputs + place, pixel[1:]).astype(
            "float32"
        )

    def _pack(self, rows: Array, columns: Array, chunk: Expr) -> None:
        nest, cut, tile, shape = self.nest, self._cut, self._cut.tile, self._gradient.geometry
        of_rows, of_columns = (self._dy, self._x) if shape.taps == 1 else (self._x, self._dy)

        def copy(
            packed: Array, read: Callable[..., Expr], runs: int, length: int, step: int, lanes: int
        ) -> None:
            count = ceil_div(length, step)
            with (
                nest.loops("run", (shape.groups, runs)) as (group, run),
                nest.loop("panel", count, hints=INTERIOR) as panel,
                nest.loop("pixel", PIXELS, "unrolled") as pixel,
                nest.vectors(ceil_div(step, lanes), lanes) as n,
            ):
                position, place = chunk * cut.depth + task * PIXELS + pixel, panel * step + n
                exists = [position < live(math.prod(self._grid)), place < length]
                value = where(exists, read(unravel(position, self._grid), group, run, place))
                nest.store(packed, (group, run * count + panel, task * PIXELS + pixel, n), value)

        with nest.loop("task", cut.depth // PIXELS, hints=TASK) as task:
            copy(rows, of_rows, self._runs, self._run, tile.pixels, power_of_two_at_least(tile.pixels))
            copy(columns, of_columns, 1, cut.columns, tile.channels, tile.lanes)

    def _multiply(self, rows: Array, columns: Array, partial: Array, chunk: Expr) -> None:
        nest, cut, tile, shape = self.nest, self._cut, self._cut.tile, self._gradient.geometry
        count, is_last = cut.width // tile.channels, chunk + 1 - live(self._chunks) >= 0
        with (
            nest.loops("task", (shape.groups, cut.blocks, self._strips), hints=TASK) as (group, block, strip),
            nest.loop("panel", count, hints=CASES | TASK) as panel,
        ):
            left, held = (block * count + panel) * tile.channels, (group, block, strip, panel)

            def of_columns(k: Expr, n: Expr) -> Expr:
                exists = left + n // tile.lanes * tile.lanes < cut.columns
                return where([exists], columns(group, block * count + panel, k, n))

            factors = lambda m, k: rows(group, strip, k, m), of_columns
            with product(nest, tile, "float32", lambda *_: 0.0, cut.depth, *factors) as (m, n, own):
                total = own + where([chunk > 0], partial(*held, m, n))
                if shape.taps > 1:
                    nest.store(partial, (*held, m, n), total)
                else:
                    nest.store(partial, (*held, m, n), total, [chunk + 1 < live(self._chunks)])
                    self._store(group, strip * tile.pixels + m, left + n, total, is_last)

    def _transpose(self, partial: Array, chunk: Expr) -> None:
        nest, cut, tile, shape = self.nest, self._cut, self._cut.tile, self._gradient.geometry
        lanes = tile.lanes
        with (
            nest.loops("task", (shape.groups, ceil_div(cut.columns, lanes)), hints=TASK) as (group, vector),
            nest.if_positive(chunk + 2 - live(self._chunks)),
            by_vectors(nest, lanes, ceil_div(cut.rows, lanes), lanes, lanes > 1) as (m, n),
        ):
            run, tap = unravel(n % shape.taps, (self._runs, self._run // shape.inputs))
            strip, row = unravel(tap * shape.inputs + n // shape.taps, (1, tile.pixels))
            block, panel, own = unravel(vector, (cut.blocks, cut.width // tile.channels, tile.vectors))
            total = partial(
                group, block, run * (self._strips // self._runs) + strip, panel, row, own * lanes + m
            )
            self._store(group, vector * lanes + m, n, where([n < cut.rows], total))

    def _store(self, group: Expr, output: Expr, column: Expr, total: Expr, *conditions: Expr) -> None:
        gradient, outputs = self._gradient, self._gradient.geometry.outputs
        place, exists = (group * outputs + output, column), [output < outputs, column < gradient.out_shape[1]]
        self.nest.store(gradient.out, place, gradient.finished(total, place), [*conditions, *exists])

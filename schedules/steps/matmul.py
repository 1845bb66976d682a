"""A product of two activations, with any strides.

    for batch, block of rows, block of columns:    tasks
        for chunk of the sum:
            panels[panel, step, column] = b    transposed in registers if need be
            for panel, strip of rows:
                accumulators[rows, vectors] += a[row, step] * panels[step, vector]    in registers
        y = epilogue(accumulators)

If the result's columns are few or far apart, it computes the transposed product.
"""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx
from tvm.tirx import PrimFunc

from convsmith.core.elements import SUM_BYTES
from convsmith.core.sizes import is_dynamic, typical, typical_shape
from convsmith.graph.matmul import MatMul
from convsmith.graph.step import StepProblem
from convsmith.ops.loop_nest import Array, LoopNest
from convsmith.ops.stages import Expr, live, where
from convsmith.ops.strided import FusedTensor, Strided
from convsmith.schedules.algorithm import Config, Features, Job, Knobs
from convsmith.schedules.blocks import Element, Tile, by_vectors, even_share, left_of, pieces_of, product
from convsmith.schedules.cpu.costs import Costs, waste
from convsmith.schedules.sizes import ceil_div, lanes_over

from .algorithm import StepAlgorithm, inside, tasks_if_worthwhile

COLUMNS = 64  # of a task, about


class Panels(StepAlgorithm):
    name = "matmul"
    operations = (MatMul,)

    def knobs(self, job: Job) -> Knobs:
        return {
            "pixels": tuple(range(1, 15)),
            "vectors": (1, 2, 3, 4),
            "rows": (24, 48, 96, 192, 384),
            "depth": (64, 128, 256, 512),
        }

    def default(self, job: Job) -> Config:
        rows, columns = map(typical, _oriented(job.step, job.step.results[0].shape[-2:]))
        vectors = min(job.target.registers // 8, ceil_div(columns, _lanes(job)))
        return {"pixels": tile_rows(job, vectors, rows), "vectors": vectors, "rows": 192, "depth": 256}

    def conflict(self, job: Job, config: Config) -> str | None:
        return register_conflict(job, config)

    def features(self, job: Job, config: Config) -> Features:
        *batch, _, _ = shape = typical_shape(job.step.results[0].shape)
        (rows, columns), terms = _oriented(job.step, shape[-2:]), typical(job.step.inputs[0].shape[-1])
        tile, count = Tile(config["pixels"], config["vectors"], _lanes(job)), math.prod(batch)
        height, width = (
            even_share(rows, config["rows"], tile.pixels),
            even_share(columns, COLUMNS, tile.channels),
        )
        depth = even_share(terms, config["depth"], tile.lanes)
        across, down = ceil_div(columns, width), ceil_div(rows, height)
        return Costs(
            cycles=count * ceil_div(terms, depth) * product_cycles(job, tile, rows, columns, depth),
            near_bytes=depth * tile.channels * SUM_BYTES,
            task_bytes=height * (depth + width) * SUM_BYTES,
            l2_traffic=count * rows * terms * ceil_div(columns, tile.channels) * SUM_BYTES,
            far_traffic=count * (terms * (rows * across + columns * down) + rows * columns) * SUM_BYTES,
            copies=count * terms * columns * down * SUM_BYTES,
            accumulators=tile.pixels * tile.vectors,
            registers=tile_registers(config),
            steps=depth,
            tails=waste((rows, tile.pixels), (columns, tile.channels)),
            tasks=count * across * down,
        ).features(job, 2 * math.prod(shape) * terms)

    def function(self, job: Job, config: Config) -> PrimFunc:
        return _Writer(job, config).nest.function()


class _Writer:
    def __init__(self, job: Job, config: Config) -> None:
        nest, step, tile = LoopNest(), job.step, Tile(config["pixels"], config["vectors"], _lanes(job))
        self.nest, self._step, self._tile = nest, step, tile
        self._a, self._b = _oriented(step, Strided.each(nest, step.inputs))
        y = FusedTensor(nest, "y", step.results[0], shape := step.results[0].shape)
        self._dtype, self._terms = step.inputs[0].access.dtype, step.inputs[0].shape[-1]
        self._pairs = 2 if self._dtype == "int16" else 1  # terms that a lane takes at once
        self._rows, self._columns = rows, columns = _oriented(step, shape[-2:])
        self._height = height = even_share(rows, config["rows"], tile.pixels)
        self._width = width = even_share(columns, COLUMNS, tile.channels)
        self._depth = even_share(self._terms, config["depth"], tile.lanes * self._pairs)
        tasks = tasks_if_worthwhile(*shape, self._terms // 16 + 1)
        with nest.loops(
            "task", [*shape[:-2], ceil_div(rows, height), ceil_div(columns, width)], hints=tasks
        ) as task:
            self._batch, self._top, self._left = task[:-2], task[-2] * height, task[-1] * width
            self._own_rows = left_of(rows, self._top, height)
            self._own_columns = left_of(columns, self._left, width)
            accumulators = nest.scratch("accumulators", (height, width), _accumulator_type(job))
            with nest.loop("chunk", ceil_div(self._terms, self._depth)) as chunk:
                self._add_chunk(accumulators, chunk)
            vectors = pieces_of(self._own_columns, tile.lanes)
            with by_vectors(nest, self._own_rows, vectors, tile.lanes, False) as (m, n):
                index = self._at(self._top + m, self._left + n)
                exists = inside([self._left + n], [columns], [tile.lanes])
                nest.store(
                    y.memory.tensor, y.memory.place(index), y.epilogue(accumulators(m, n), index), exists
                )

    def _at(self, row: Expr, column: Expr) -> list[Expr]:
        return [*self._batch, *_oriented(self._step, (row, column))]

    def _add_chunk(self, accumulators: Array, chunk: Expr) -> None:
        nest, tile, terms, first = self.nest, self._tile, self._terms, chunk * self._depth
        is_whole = not is_dynamic(terms) and terms <= self._depth
        steps = pieces_of(terms if is_whole else left_of(terms, first, self._depth), self._pairs)
        left = self._left_factor(first)
        with nest.loop("panel", pieces_of(self._own_columns, tile.channels)) as panel:
            right = self._panel(first, steps, self._left + panel * tile.channels)
            with nest.loop("strip", pieces_of(self._own_rows, tile.pixels)) as strip:

                def held(m: Expr, n: Expr) -> tuple[Expr, Expr]:
                    return strip * tile.pixels + m, panel * tile.channels + n

                def so_far(m: Expr, n: Expr) -> Expr:
                    return where([chunk > 0], accumulators(*held(m, n)))

                factors = lambda m, k: left(strip * tile.pixels + m, k), right
                dtype = str(accumulators.buffer.dtype)
                with product(nest, tile, dtype, so_far, steps, *factors, self._pairs) as (m, n, total):
                    nest.store(accumulators, held(m, n), total)

    def _left_factor(self, first: Expr) -> Element:
        """Reads the rows in place, unless their terms must be paired. Rows past the end repeat the last."""

        def element(m: Expr, k: Expr) -> Expr:
            row, is_ragged = self._top + m, self._rows % self._tile.pixels
            return self._a(self._at(tirx.min(row, live(self._rows - 1)) if is_ragged else row, first + k))

        if self._pairs == 1:
            return element
        rows, lanes = (
            self.nest.scratch("rows", (self._height, self._depth), self._dtype),
            2 * self._tile.lanes,
        )
        count = pieces_of(self._own_rows, self._tile.pixels) * self._tile.pixels
        with by_vectors(self.nest, count, self._depth // lanes, lanes, False) as (m, k):
            self.nest.store(rows, (m, k), where([first + k < live(self._terms)], element(m, k)))
        return rows.__call__

    def _panel(self, first: Expr, steps: Expr, left: Expr) -> Element:
        """Copies a chunk of the columns of one register tile."""
        nest, tile, pairs = self.nest, self._tile, self._pairs
        panel = nest.scratch("panel", (self._depth // pairs, tile.channels * pairs), self._dtype)
        transposes = _oriented(self._step, self._b.strides[-2:])[0] == 1 and tile.lanes > 1 and pairs == 1
        with by_vectors(nest, steps, tile.vectors, tile.lanes * pairs, transposes) as (step, n):
            place = first + step * pairs + n % pairs, left + n // pairs
            exists = inside(
                place, (self._terms, self._columns), (tile.lanes if transposes else pairs, tile.channels)
            )
            nest.store(panel, (step, n), where(exists, self._b(self._at(*place))))
        return lambda k, n: panel(k // pairs, n * pairs + k % pairs)


def tile_rows(job: Job, vectors: int, rows: int) -> int:
    """Returns the height of a register tile that leaves few of that many rows idle."""
    most = min((job.target.registers - 2) // vectors - 1, 12)
    return ceil_div(rows, ceil_div(rows, most))


def product_cycles(job: Job, tile: Tile, rows: int, columns: int, steps: int) -> float:
    """Estimates the time of a product in whole register tiles, with their loads and stores."""
    accumulators, loads = tile.pixels * tile.vectors, tile.pixels + tile.vectors
    step = max(accumulators / 2, loads / 2, job.target.latency) + loads / 6
    return ceil_div(rows, tile.pixels) * ceil_div(columns, tile.channels) * (steps * step + 2 * accumulators)


def tile_registers(config: Config) -> int:
    return int((config["pixels"] + 1) * config["vectors"]) + 1


def register_conflict(job: Job, config: Config) -> str | None:
    needed = tile_registers(config)
    return f"the tile needs {needed} registers" if needed > job.target.registers else None


def _oriented(step: StepProblem, pair: Sequence[object]) -> Sequence:
    (rows, columns), strides = map(typical, step.results[0].shape[-2:]), step.results[0].access.strides
    is_transposed = columns < min(rows, 4) or (strides[-2] == 1 and rows >= 4)
    return pair[::-1] if is_transposed else pair


def _lanes(job: Job) -> int:
    columns = _oriented(job.step, job.step.results[0].shape[-2:])[1]
    return lanes_over(columns, job.target.vector_bytes // np.dtype(_accumulator_type(job)).itemsize)


def _accumulator_type(job: Job) -> str:
    dtype: str = job.step.inputs[0].access.dtype
    return "int32" if dtype == "int16" else dtype

"""A product of two activations, with any strides.

    for batch, block of rows, block of columns:    tasks
        for chunk of the sum:
            panels[panel, step, column] = b    transposed in registers if need be
            for panel, strip of rows:
                accumulators[rows, vectors] += a[row, step] * panels[step, vector]    in registers
        y = epilogue(sums)

If the result's columns are few or far apart, it computes the transposed product.
"""

import math
from collections.abc import Sequence

import numpy as np
from tvm import tirx
from tvm.tirx import PrimFunc

from convsmith.core.sizes import Dim, is_dynamic, typical
from convsmith.graph.matmul import MatMul
from convsmith.graph.step import StepProblem
from convsmith.ops.loop_nest import LoopNest
from convsmith.ops.stages import Expr, live, where
from convsmith.ops.strided import FusedTensor, Strided
from convsmith.schedules.algorithm import Config, Job, Knobs
from convsmith.schedules.cpu.tiles import Tile
from convsmith.schedules.sizes import ceil_div, lanes_over, round_up

from .algorithm import StepAlgorithm, inside, tasks_if_worthwhile
from .blocks import by_vectors, left_of, pieces_of, product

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

    def function(self, job: Job, config: Config) -> PrimFunc:
        nest, step, tile = LoopNest(), job.step, Tile(config["pixels"], config["vectors"], _lanes(job))
        a, b = Strided.each(nest, step.inputs)
        y, dtype, lanes = (
            FusedTensor(nest, "y", step.results[0], step.results[0].shape),
            step.inputs[0].access.dtype,
            tile.lanes,
        )
        *batch, terms = *step.results[0].shape[:-2], step.inputs[0].shape[-1]
        (rows, columns), (a, b) = _oriented(step, step.results[0].shape[-2:]), _oriented(step, (a, b))
        height, width = (
            even_share(rows, config["rows"], tile.pixels),
            even_share(columns, COLUMNS, tile.channels),
        )
        depth, tasks = (
            even_share(terms, config["depth"], lanes),
            tasks_if_worthwhile(*batch, rows, columns, terms // 16 + 1),
        )
        transposes = next(iter(_oriented(step, b.strides[-2:]))) == 1 and lanes > 1
        with nest.loops(
            "task", [*batch, ceil_div(rows, height), ceil_div(columns, width)], hints=tasks
        ) as task:
            top, left = task[-2] * height, task[-1] * width

            def at(row: Expr, column: Expr) -> list[Expr]:
                return [*task[:-2], *_oriented(step, (row, column))]

            sums = nest.scratch("sums", (height, width), dtype)
            panels = nest.scratch("panels", (width // tile.channels, depth, tile.channels), dtype)
            own_rows, own_columns = left_of(rows, top, height), left_of(columns, left, width)
            with nest.loop("chunk", ceil_div(terms, depth)) as chunk:
                first = chunk * depth
                steps = terms if not is_dynamic(terms) and terms <= depth else left_of(terms, first, depth)
                with nest.loop("panel", pieces_of(own_columns, tile.channels)) as panel:
                    with by_vectors(nest, steps, tile.vectors, lanes, transposes) as (k, n):
                        place = first + k, left + panel * tile.channels + n
                        exists = inside(place, (terms, columns), (lanes if transposes else 1, tile.channels))
                        nest.store(panels, (panel, k, n), where(exists, b(at(*place))))
                    with nest.loop("strip", pieces_of(own_rows, tile.pixels)) as strip:

                        def held(m: Expr, n: Expr) -> tuple[Expr, Expr]:
                            return strip * tile.pixels + m, panel * tile.channels + n

                        def of_a(m: Expr, k: Expr) -> Expr:
                            row = top + strip * tile.pixels + m  # a strip past the end repeats the last row
                            return a(
                                at(tirx.min(row, live(rows - 1)) if rows % tile.pixels else row, first + k)
                            )

                        def so_far(m: Expr, n: Expr) -> Expr:
                            return where([chunk > 0], sums(*held(m, n)))

                        with product(
                            nest, tile, dtype, so_far, steps, of_a, lambda k, n: panels(panel, k, n)
                        ) as (m, n, total):
                            nest.store(sums, held(m, n), total)
            with by_vectors(nest, own_rows, pieces_of(own_columns, lanes), lanes, False) as (m, n):
                index, exists = at(top + m, left + n), inside([left + n], [columns], [lanes])
                nest.store(y.memory.tensor, y.memory.place(index), y.epilogue(sums(m, n), index), exists)
        return nest.function()


def tile_rows(job: Job, vectors: int, rows: int) -> int:
    """Returns the height of a register tile that leaves few of that many rows idle."""
    most = min((job.target.registers - 2) // vectors - 1, 12)
    return ceil_div(rows, ceil_div(rows, most))


def register_conflict(job: Job, config: Config) -> str | None:
    needed = (config["pixels"] + 1) * config["vectors"] + 1
    return f"the tile needs {needed} registers" if needed > job.target.registers else None


def even_share(total: Dim, most: int, granule: int) -> int:
    """Returns the length of equal blocks of whole granules, none much longer than `most`."""
    return round_up(most if is_dynamic(total) else ceil_div(total, ceil_div(total, most)), granule)


def _oriented(step: StepProblem, pair: Sequence[object]) -> Sequence:
    (rows, columns), strides = map(typical, step.results[0].shape[-2:]), step.results[0].access.strides
    is_transposed = columns < min(rows, 4) or (strides[-2] == 1 and rows >= 4)
    return pair[::-1] if is_transposed else pair


def _lanes(job: Job) -> int:
    columns = _oriented(job.step, job.step.results[0].shape[-2:])[1]
    return lanes_over(
        columns, math.ceil(job.target.vector_bytes / np.dtype(job.step.inputs[0].access.dtype).itemsize)
    )

"""Each warp multiplies 16x16 fragments of the tiles on tensor cores, with float32 sums."""

import functools
import math
from collections.abc import Iterator

from tvm.s_tir import Schedule

from convsmith.ops.arithmetic import Arithmetic
from convsmith.ops.stages import Expr, copy_of, opaque, reduction, stage, total, unravel
from convsmith.schedules.algorithm import Config, Job, Knobs
from convsmith.schedules.loops import loops_of, unroll
from convsmith.schedules.sizes import ceil_div, power_of_two_at_least
from convsmith.targets import hints

from . import rewrites
from .product import Engine, Factor, Product, Tile, Write

FRAGMENT, WARP = 16, 32
HALVES_AT_ONCE = 8  # a copy's 16 bytes, and the padding that keeps fragments on 32-byte boundaries
LANES = 4  # of the finish
MOST_FRAGMENTS = 16  # each takes 8 of a thread's registers


def refusal(job: Job) -> str | None:
    if job.device.target.api != "cuda" or job.problem.dtype != "float16":
        return "tensor cores are for float16 on CUDA"
    return None


class TensorCores(Engine):
    @staticmethod
    def knobs(job: Job, arithmetic: Arithmetic) -> Knobs:
        counts = (1, 2, 4)
        return {
            "warps_x": counts,
            "warps_y": counts,
            "rows": counts,
            "columns": counts,
            "depth": (16, 32, 64),
            "buffers": (1, 2),
        }

    @staticmethod
    def suggestions(job: Job, arithmetic: Arithmetic, product: Product) -> Iterator[Config]:
        down, across = (power_of_two_at_least(ceil_div(size, FRAGMENT)) for size in product[1:3])
        warps_x = min(2, across)
        warps_y = min(4 // warps_x, down)
        for rows, columns in ((4, 2), (2, 2), (2, 1), (1, 1)):
            for depth in (32, 16) if product.depth > 16 else (16,):
                yield {
                    "warps_x": warps_x,
                    "warps_y": warps_y,
                    "rows": min(rows, down // warps_y),
                    "columns": min(columns, across // warps_x),
                    "depth": depth,
                    "buffers": 2,
                }

    @property
    def block(self) -> tuple[int, ...]:
        return WARP, self.config["warps_x"], self.config["warps_y"]

    @functools.cached_property
    def tiles(self) -> tuple[Tile, Tile]:
        """Fragments load from either order, so nothing is transposed."""
        knobs, (left, right) = self.config, self.product.along_depth
        rows, columns = knobs["warps_y"] * knobs["rows"], knobs["warps_x"] * knobs["columns"]
        return (
            Tile("left", rows * FRAGMENT, knobs["depth"], left, False, HALVES_AT_ONCE, HALVES_AT_ONCE),
            Tile("right", columns * FRAGMENT, knobs["depth"], right, False, HALVES_AT_ONCE, HALVES_AT_ONCE),
        )

    @property
    def local_bytes(self) -> int:
        return super().local_bytes + math.prod(self.block[1:]) * FRAGMENT**2 * 4

    def conflict(self) -> str | None:
        warps, fragments = math.prod(self.block[1:]), self.config["rows"] * self.config["columns"]
        if fragments > MOST_FRAGMENTS * 8 // max(warps, 8):
            return f"{fragments} fragments for each of {warps} warps don't fit the registers"
        return super().conflict()

    def define(self, left: Factor, right: Factor, write: Write) -> None:
        knobs, (a, b) = self.config, self._staged(left, right)
        k = reduction(step=self.steps, fragment=knobs["depth"] // FRAGMENT, term=FRAGMENT)

        def place(y: Expr, x: Expr, down: Expr, across: Expr, row: Expr, column: Expr) -> tuple[Expr, Expr]:
            return (y * knobs["rows"] + down) * FRAGMENT + row, (
                x * knobs["columns"] + across
            ) * FRAGMENT + column

        def add_up(group: Expr, *index: Expr) -> Expr:
            (row, column), depth = place(*index), k.fragment * FRAGMENT + k.term
            return total(
                self.arithmetic.product(a(group, 0, k.step, row, depth), b(group, 0, k.step, column, depth)),
                k,
            )

        fragments = {"group": math.prod(self.grid), "y": knobs["warps_y"], "x": knobs["warps_x"]}
        fragments |= {"down": knobs["rows"], "along": knobs["columns"]}
        elements = fragments | {"row": FRAGMENT, "column": FRAGMENT}
        # Which thread holds which sum is not documented, so each fragment is finished from local memory.
        patch = copy_of("patch", elements, stage("sums", elements, add_up))

        def within(turn: Expr, thread: Expr, lane: Expr) -> list[Expr]:
            return unravel((turn * WARP + thread) * LANES + lane, (FRAGMENT, FRAGMENT))

        write(
            fragments | {"turn": FRAGMENT**2 // (WARP * LANES), "thread": WARP, "lane": LANES},
            lambda *i: patch(*i[:5], *map(opaque, within(*i[5:]))),
            lambda *i: self._locate(i[0], *place(*i[1:5], *within(*i[5:]))),
        )

    def schedule(self, sch: Schedule, stage: str) -> None:
        result = loops_of(sch, stage)
        rewrites.launch(sch, result.group, x=result.thread, y=result.x, z=result.y)
        unroll(sch, result.down, result.along, result.turn)
        sch.vectorize(result.lane)
        sch.annotate(rewrites.compute_at(sch, "patch", result.along, "warp").row, hints.FRAGMENT, 1)
        sums = rewrites.compute_at(sch, "sums", result.x, "wmma.accumulator")
        sch.reorder(sums.step, sums.fragment, sums.down, sums.along, sums.row, sums.column, sums.term)
        unroll(sch, sums.fragment, sums.down, sums.along)
        self._fill_tiles(sch, sums.step)
        *_, cleared_row, _ = sch.get_loops(sch.decompose_reduction(sch.get_sblock("sums"), sums.step))
        for loop in (sums.row, cleared_row):
            sch.annotate(loop, hints.FRAGMENT, 1)

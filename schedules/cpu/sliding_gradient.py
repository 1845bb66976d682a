"""The weight gradient of depthwise and narrow groups: lanes span groups, and a row of taps slides along x.

for split, set of channels:    tasks
    for chunk:
        copy its x and dy, if asked to
        for tile of inputs and taps, for one vector:
            for position:
                accumulators[tile] += x[position + tap, vector] * dy[position, vector]
            partial += sums
for set, vector:    tasks
    add up the splits, transpose, apply the epilogue, and store
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from convsmith.ops.stages import Expr
from convsmith.ops.weight_gradient import gradient_geometry
from convsmith.schedules.algorithm import Config, Counts, Job, Knobs
from convsmith.schedules.blocks import even_share
from convsmith.schedules.sizes import ceil_div, divisor_at_most, divisors

from .boxes import MAX_WIDTH
from .costs import image_bytes, is_aliased
from .depthwise import Depthwise
from .lanes import GroupLanes
from .narrow_groups import NarrowGroups
from .split_k import Channels, SplitKAlgorithm, Tile
from .work import HALVES, splits_for

MAX_PIXELS = 8
LEAST_WALK = 8  # vectors


@dataclass(frozen=True)
class Sweeps:
    """A set is one sweep of vectors."""

    lanes: GroupLanes
    lanes_are_inputs = False

    @property
    def sets(self) -> tuple[int, ...]:
        return (self.lanes.sweeps,)

    @property
    def extents(self) -> tuple[int, int, int]:
        return self.lanes.sweep, self.lanes.geometry.inputs, self.lanes.width

    @property
    def spans(self) -> tuple[int, int]:
        return self.lanes.sweep_inputs, self.lanes.sweep_groups * self.lanes.geometry.outputs

    @property
    def shuffles_inputs(self) -> bool:
        return self.lanes.together > 1

    def starts(self, which: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
        first, shape = self.lanes.first_group(which[0]), self.lanes.geometry
        return first * shape.inputs, first * shape.outputs, 0

    def factors(self, vector: Expr, input: Expr, lane: Expr) -> tuple[Expr, Expr]:
        return self.lanes.group_in_sweep(
            vector, lane
        ) * self.lanes.geometry.inputs + input, self.lanes.output(vector, lane)

    def owns(self, which: Sequence[Expr], vector: Expr, lane: Expr) -> list[Expr]:
        return [lane < self.lanes.used, *self.lanes.is_first_to_hold(which[0], vector, lane)]


class _SlidingGradient(SplitKAlgorithm):
    later_knobs: ClassVar[Config] = {"vectors": 1, "columns": MAX_WIDTH}

    def knobs(self, job: Job) -> Knobs:
        shape = gradient_geometry(job.problem)
        most, row = job.target.registers - 4, shape.kernel[-1]
        sweeps = divisors(GroupLanes.of(shape, job.target.lanes, 1, 1).vectors)
        return {
            "taps": tuple(
                sorted({ceil_div(row, n) for n in range(1, min(row, 256) + 1)} & {*range(most + 1)}) or [most]
            ),
            "tap_rows": tuple(n for n in divisors(shape.kernel[-2] if shape.rank > 1 else 1) if n <= most),
            "inputs": tuple(n for n in divisors(shape.inputs) if n <= most),
            "pixels": tuple(range(1, min(shape.out[-1], MAX_PIXELS) + 1)),
            "vectors": (1, 2, 3, 4),
            "columns": (*range(2, MAX_PIXELS + 1), MAX_WIDTH),
            "sweep": Counts(sweeps[:4] + sweeps[4:][-2:]),
            **super().knobs(job),
        }

    def default(self, job: Job) -> Config:
        knobs, l2 = self.knobs(job), job.machine.l2
        in_place = job.geometry.layout.channels_last
        config = self._best_tile(job, knobs) | {"stage": "none" if in_place else "x+dy", "bands": 1 << 62}
        config["columns"] = MAX_WIDTH
        if walk := self._walk(job, knobs, config):
            return walk
        # A group's tiles go over a chunk many times, and meanwhile the CPU fetches nothing ahead by itself.
        pauses = job.geometry.inputs > 1 and sum(image_bytes(job)) > 2 * HALVES * l2
        # Whole pixels stream through memory best, as long as their sums don't crowd the cache.
        whole = config | {
            "sweep": 1 << 62,
            "splits": 1,
            "stream": int(job.streams_from_memory or pauses),
        }
        chunking = self.chunking(job, whole)
        is_small = self.chunking(job, whole | {"bands": 1}).chunk_bytes <= l2 // 2 and job.geometry.rank < 3
        is_small |= math.prod(job.geometry.out) <= job.geometry.groups and not job.streams_from_memory
        can_share_channels = is_small and knobs["sweep"][-1] % HALVES == 0  # which spares adding up splits
        if (
            in_place
            and chunking.set_bytes <= l2 // (4 if job.streams_from_memory else 8)
            and chunking.chunk_bytes <= l2 // 2
            and not can_share_channels
        ):
            return self.with_bands(
                job, self._split(job, self._widened(job, whole | {"sweep": knobs["sweep"][-1]})), l2 // 4
            )
        most = min(16, max(knobs["sweep"][-1] // HALVES, 1)) if in_place else 1
        shares = knobs["sweep"][-1] // HALVES if can_share_channels else knobs["sweep"][-1]
        sweep = divisor_at_most(shares, min(most, max(shares // 2, 1)) if can_share_channels else most)
        config = self._widened(job, config | {"sweep": sweep, "stream": 0})
        return self.with_bands(job, self._split(job, config), l2 // 2)

    def _split(self, job: Job, config: Config) -> Config:
        chunking = self.chunking(job, config | {"splits": 1})
        return config | {"splits": splits_for(job, math.prod(chunking.channels.sets), chunking.set_bytes)}

    def _walk(self, job: Job, knobs: Knobs, config: Config) -> Config | None:
        """Takes a few whole pixels at a time, in memory order, and keeps the taps' accumulators in L1.

        That pays where a tile has too few products for each cache line to hide a scattered fetch.
        """
        shape, machine = job.geometry, job.machine
        if not (shape.layout.channels_last and shape.inputs == 1 and shape.rank > 1):
            return None
        columns = even_share(shape.out[-1], min(machine.l1_ways - 1, MAX_PIXELS), 1)
        most = machine.l1 * 5 // (8 * shape.taps * job.target.vector_bytes)
        sweep = divisor_at_most(knobs["sweep"][-1], most)
        walk = config | {"taps": shape.kernel[-1], "tap_rows": 1, "vectors": 2, "sweep": sweep, "stream": 0}
        walk |= {"columns": columns, "pixels": columns, "bands": knobs["bands"][-1]}
        # A tile that takes several lines of each pixel can go along a whole row, which the CPU fetches ahead.
        wide = walk | {"vectors": 4, "columns": MAX_WIDTH}
        walk = wide if sweep % 4 == 0 and _registers(wide) <= job.target.registers else walk
        is_crowded = shape.groups * shape.element.bytes % (512 if shape.axes[-1].stride > 1 else 1024) == 0
        pays = is_crowded and math.prod(shape.out) >= 4 * shape.taps and not job.streams_from_memory
        if (
            not pays
            or columns < 2
            or sweep % 2
            or sweep < LEAST_WALK
            or _registers(walk) > job.target.registers
        ):
            return None
        return self._split(job, walk)

    def _widened(self, job: Job, config: Config) -> Config:
        """Neighbouring vectors or inputs in one tile use up the lines that the cache fetches together."""
        shape, line = job.geometry, job.target.vectors_per_line
        tiles: list[Config] = []
        if shape.inputs > 1:
            if (
                is_aliased(job)
                and config["inputs"] == 1
                and shape.inputs % 4 == 0
                and shape.out[-1] > MAX_PIXELS
            ):
                tiles.append({"inputs": 4, "tap_rows": 1, "pixels": 1})
        else:
            is_long = shape.out[-1] >= 3 * MAX_PIXELS  # in a short row, the borders need the unrolling
            if is_long and shape.taps <= 9:
                tiles += [{"vectors": count, "pixels": 1} for count in (2, 3)]
            if line > 1 and is_aliased(job):
                tiles.append({"vectors": line, "tap_rows": 1, "pixels": min(shape.out[-1], 2)})
        wider = (config | tile for tile in tiles if config["sweep"] % tile.get("vectors", 1) == 0)
        return next((each for each in wider if _registers(each) <= job.target.registers), config)

    def _best_tile(self, job: Job, knobs: Knobs) -> Config:
        shape = gradient_geometry(job.problem)
        most = knobs["pixels"][-1] if shape.inputs == 1 else min(4, shape.out[-1])
        pixels = max(
            range(ceil_div(most, 2), MAX_PIXELS + 1),
            key=lambda n: (shape.out[-1] % n == 0, n > 2, -abs(n - most)),
        )
        pixels = min(pixels, shape.out[-1])
        tiles = [
            {"taps": taps, "tap_rows": rows, "inputs": inputs, "pixels": unrolled, "vectors": 1}
            for taps, rows, inputs in itertools.product(knobs["taps"], knobs["tap_rows"], knobs["inputs"])
            for unrolled in (pixels, 1)
        ]

        def merit(tile: Config) -> tuple[int, ...]:
            """Prefers enough accumulators to hide the latency, then few passes over x, then small code."""
            return (
                min(_accumulators(tile), 7),
                tile["taps"],
                tile["inputs"] == shape.inputs and tile["pixels"] == pixels,  # else each tap shuffles x again
                _accumulators(tile) <= 12,
                tile["inputs"],
                _accumulators(tile),
                tile["pixels"],
            )

        # LLVM spills a tile that takes nearly all the registers.
        return max(
            tiles, key=lambda tile: (min(job.target.registers * 7 // 8 - _registers(tile), 0), merit(tile))
        )

    def conflict(self, job: Job, config: Config) -> str | None:
        if _registers(config) > job.target.registers:
            return f"the tile needs {_registers(config)} registers; the target has {job.target.registers}"
        return super().conflict(job, config)

    def channels_and_tile(self, job: Job, config: Config) -> tuple[Channels, Tile]:
        lanes = GroupLanes.of(gradient_geometry(job.problem), job.target.lanes, 1, config["sweep"])
        vectors = divisor_at_most(lanes.sweep, config["vectors"])
        return Sweeps(lanes), Tile(
            vectors, config["inputs"], config["tap_rows"], config["taps"], config["pixels"]
        )


def _accumulators(config: Config) -> int:
    return int(config["taps"] * config["tap_rows"] * config["inputs"] * config["vectors"])


def _registers(config: Config) -> int:
    """Counts the accumulators, the vectors of dy under a row of taps, and two for x and its shuffle."""
    return _accumulators(config) + int(min(config["taps"], config["pixels"]) * config["vectors"]) + 2


class DepthwiseGradient(_SlidingGradient):
    name = "depthwise"

    def refusal(self, job: Job) -> str | None:
        return Depthwise.refuses_groups(job) or super().refusal(job)


class NarrowGroupsGradient(_SlidingGradient):
    name = "narrow_groups"

    def refusal(self, job: Job) -> str | None:
        return NarrowGroups.refuses_groups(job) or super().refusal(job)

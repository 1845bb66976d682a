"""The weight gradient of wide groups: values of x are broadcast against vectors of dy.

for split, set of channels:    tasks
    for chunk:
        copy its x and dy, if asked to
        for tile of output vectors, inputs and taps:
            for position:
                sums[tile] += x[position + tap, input] * dy[position, vector]
            partial += sums
for set, vector:    tasks
    add up the splits, transpose, finish and store
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from convsmith.ops.geometry import Geometry
from convsmith.ops.stages import Expr
from convsmith.ops.weight_gradient import gradient_geometry, is_plain_product
from convsmith.schedules.algorithm import Config, Counts, Job, Knobs
from convsmith.schedules.sizes import ceil_div, divisor_at_most, divisors, ladder

from . import tiles
from .split_k import Channels, SplitKAlgorithm, Tile
from .work import channel_blocks, splits_for

FEW_INPUTS = 8


@dataclass(frozen=True)
class Blocks:
    """A set is a group, a part of its output channels and a part of its input channels."""

    geometry: Geometry
    sets: tuple[int, ...]
    extents: tuple[int, int, int]
    shuffles_inputs = lanes_are_inputs = False

    @property
    def spans(self) -> tuple[int, int]:
        vectors, inputs, lanes = self.extents
        return min(inputs, self.geometry.inputs), min(vectors, ceil_div(self.geometry.outputs, lanes)) * lanes

    def starts(self, which: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
        (group, output_part, input_part), (vectors, inputs, lanes) = which, self.extents
        first_output = group * self.geometry.outputs + output_part * vectors * lanes
        return group * self.geometry.inputs + input_part * inputs, first_output, input_part * inputs

    def factors(self, vector: Expr, input: Expr, lane: Expr) -> tuple[Expr, Expr]:
        return input, vector * self.extents[2] + lane

    def owns(self, which: Sequence[Expr], vector: Expr, lane: Expr) -> list[Expr]:
        vectors, _, lanes = self.extents
        return [(which[1] * vectors + vector) * lanes + lane < self.geometry.outputs]


class DenseGradient(SplitKAlgorithm):
    name = "direct"

    def product(self, job: Job) -> Job:
        """The job as the register tile sees it."""
        return job

    def knobs(self, job: Job) -> Knobs:
        shape = self.product(job).geometry
        tile = tiles.tile_knobs(self.product(job), shape.inputs)
        few_inputs = shape.inputs < FEW_INPUTS  # then taps fill the tile
        rows, taps = ((1, *shape.kernel)[-2:]) if few_inputs else (1, 1)
        return {
            "inputs": tile["pixels"],
            "vectors": tile["vectors"],
            "taps": tuple(n for n in divisors(taps) if n <= tiles.MAX_PIXELS),
            "tap_rows": tuple(n for n in divisors(rows) if n <= 3),
            "output_parts": Counts(ladder(1, ceil_div(shape.outputs, job.target.lanes))),
            "input_parts": Counts(ladder(1, ceil_div(shape.inputs, 32))),
            "unroll": Counts((1, 2, 4)),
            **super().knobs(job),
        }

    def default(self, job: Job) -> Config:
        shape, threads, l2 = self.product(job).geometry, job.machine.threads, job.machine.l2
        config = self._best_tile(job) | {"output_parts": 1, "input_parts": 1, "bands": 1, "splits": 1}
        config |= {"unroll": 2 if config["taps"] == 1 else 1, "stage": self._what_to_stage(job, config)}
        # A set's partial sums stay in L2. Where they are large beside an image, threads take sets of their
        # own too, because splits would have to be added up afterwards.
        image_bytes = shape.element.bytes * math.prod(shape.out) * (shape.inputs + shape.outputs)
        while True:
            chunking = self.chunking(job, config)
            sets, (vectors, inputs, lanes) = math.prod(chunking.channels.sets), chunking.channels.extents
            wants_sets = splits_for(job, sets) > 1 and sets < threads and 4 * chunking.set_bytes > image_bytes
            output_blocks, input_blocks = vectors // config["vectors"], inputs // config["inputs"]
            if not (chunking.set_bytes > l2 * 5 // 8 or wants_sets) or output_blocks == input_blocks == 1:
                break
            # Each cut copies the other operand again, so the longer side is cut, if it comes out even.
            is_even = output_blocks % 2 == 0 and shape.outputs % (config["vectors"] * lanes) == 0
            cuts_outputs = (
                input_blocks == 1 or (is_even and vectors * lanes >= inputs) or (output_blocks > input_blocks)
            )
            config["output_parts" if cuts_outputs else "input_parts"] *= 2
        config |= {"splits": splits_for(job, sets), "stream": int(sets == 1 and job.streams_from_memory)}
        return self.with_bands(job, config, l2 // 2)

    def conflict(self, job: Job, config: Config) -> str | None:
        return tiles.tile_conflict(job, _as_product(config)) or super().conflict(job, config)

    def channels_and_tile(self, job: Job, config: Config) -> tuple[Channels, Tile]:
        shape, lanes = self.product(job).geometry, tiles.lanes_for(self.product(job))
        output_parts, blocks = channel_blocks(
            shape.outputs, config["vectors"] * lanes, config["output_parts"]
        )
        input_parts, strips = channel_blocks(shape.inputs, config["inputs"], config["input_parts"])
        extents = (blocks * config["vectors"], strips * config["inputs"], lanes)
        pixels = divisor_at_most(gradient_geometry(job.problem).out[-1], min(config["unroll"], 8))
        tile = Tile(config["vectors"], config["inputs"], config["tap_rows"], config["taps"], pixels)
        return Blocks(shape, (shape.groups, output_parts, input_parts), extents), tile

    def _best_tile(self, job: Job) -> Config:
        knobs, product, names = self.knobs(job), self.product(job), ("inputs", "vectors", "taps", "tap_rows")
        every = (
            dict(zip(names, values, strict=True))
            for values in itertools.product(*(knobs[name] for name in names))
        )

        def cycles(tile: Config) -> float:
            taps = tile["taps"] * tile["tap_rows"]
            return tiles.step_cycles(product, _as_product(tile), product.geometry.inputs * taps) / taps

        return min((tile for tile in every if not tiles.tile_conflict(job, _as_product(tile))), key=cycles)

    def _what_to_stage(self, job: Job, tile: Config) -> str:
        """A copy pays if it is read many times, or if it spares the tiles the borders."""
        shape = job.geometry
        passes_over_dy = shape.inputs * shape.taps / _as_product(tile)["pixels"]
        if not shape.layout.channels_last or (passes_over_dy > 32 and shape.taps > 1):
            return "x+dy"
        # In place, pixels that are a multiple of 1 KiB apart would crowd into a few of the cache's sets.
        return "x" if shape.inputs * shape.groups * shape.element.bytes % 1024 == 0 else "none"


def _as_product(tile: Config) -> Config:
    return {"pixels": tile["inputs"] * tile["taps"] * tile["tap_rows"], "vectors": tile["vectors"]}


class PointwiseGradient(DenseGradient):
    """At stride 1 a plain matrix product, whose operands need no copy."""

    name = "pointwise"

    def refusal(self, job: Job) -> str | None:
        if not is_plain_product(job.problem):
            return "it is not 1x1 at stride 1 without padding"
        return super().refusal(job)

"""The weight gradient of wide groups: values of x are broadcast against vectors of dy.

for split, set of channels:    tasks
    for chunk:
        copy its x and dy, if asked to
        for tile of output vectors, inputs and taps:
            for position:
                accumulators[tile] += x[position + tap, input] * dy[position, vector]
            partial += sums
for set, vector:    tasks
    add up the splits, transpose, apply the epilogue, and store
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from convsmith.core.elements import SUM_BYTES
from convsmith.core.hardware import CACHE_LINE
from convsmith.ops.geometry import Geometry
from convsmith.ops.stages import Expr, unravel
from convsmith.ops.weight_gradient import gradient_geometry, is_plain_product
from convsmith.schedules.algorithm import Config, Counts, Job, Knobs
from convsmith.schedules.sizes import ceil_div, divisor_at_most, divisors, ladder, pieces

from . import tiles
from .costs import image_bytes
from .split_k import Channels, SplitKAlgorithm, Tile
from .work import HALVES, channel_blocks, splits_for

FEW_INPUTS, MANY_CHANNELS = 8, 256
MOST_VECTORS = 4  # by default; the strided loads of more outrun the prefetcher
MOST_REGISTERS = 30  # by default; of 32, a fuller tile runs a quarter slower
STREAMED_STEPS = 96


@dataclass(frozen=True)
class Blocks:
    """A set is a group, a part of its outputs and a part of its inputs; or several whole groups."""

    geometry: Geometry
    sets: tuple[int, ...]
    extents: tuple[int, int, int]
    shuffles_inputs = lanes_are_inputs = False

    @property
    def together(self) -> int:
        """Groups in a set."""
        return self.geometry.groups // self.sets[0]

    @property
    def vectors(self) -> int:
        """The vectors of channels in each group."""
        return self.extents[0] // self.together

    @property
    def spans(self) -> tuple[int, int]:
        (_, inputs, lanes), shape, others = self.extents, self.geometry, self.together - 1
        outputs = min(self.vectors, ceil_div(shape.outputs, lanes)) * lanes
        return others * shape.inputs + min(inputs, shape.inputs), others * shape.outputs + outputs

    def starts(self, which: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
        (_, output_part, input_part), (_, inputs, lanes) = which, self.extents
        group = which[0] * self.together
        first_output = group * self.geometry.outputs + output_part * self.vectors * lanes
        return group * self.geometry.inputs + input_part * inputs, first_output, input_part * inputs

    def factors(self, vector: Expr, input: Expr, lane: Expr) -> tuple[Expr, Expr]:
        group, vector = unravel(vector, (self.together, self.vectors)) if self.together > 1 else (0, vector)
        return group * self.geometry.inputs + input, group * self.geometry.outputs + vector * self.extents[
            2
        ] + lane

    def owns(self, which: Sequence[Expr], vector: Expr, lane: Expr) -> list[Expr]:
        within = vector % self.vectors if self.together > 1 else vector
        return [(which[1] * self.vectors + within) * self.extents[2] + lane < self.geometry.outputs]


class DenseGradient(SplitKAlgorithm):
    name = "direct"
    later_knobs: ClassVar[Config] = {"images": 1, "groups": 1}
    joins_groups = True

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
            "taps": tuple(n for n in sorted({*divisors(taps), min(taps, 2)}) if n <= tiles.MAX_PIXELS),
            "tap_rows": tuple(n for n in divisors(rows) if n <= 3),
            "output_parts": Counts(ladder(1, ceil_div(shape.outputs, job.target.lanes))),
            "input_parts": Counts(ladder(1, ceil_div(shape.inputs, 32))),
            **({"groups": Counts(divisors(shape.groups))} if shape.groups > 1 and self.joins_groups else {}),
            "unroll": Counts((1, 2, 4)),
            **super().knobs(job),
        }

    def default(self, job: Job) -> Config:
        shape, l2 = self.product(job).geometry, job.machine.l2
        config = self._best_tile(job) | {"output_parts": 1, "input_parts": 1, "bands": 1, "splits": 1}
        # Unrolled steps share the inputs under a row of taps, but each holds its own vectors of dy.
        spare = (job.target.registers - tiles.registers(job, _as_product(config))) // config["vectors"]
        config["unroll"] = 2 if config["taps"] == 1 else 4 if spare >= 4 else 1
        config["stage"] = self._what_to_stage(job, config)
        # A set's partial sums stay in L2. Where they are large beside an image, threads take sets of their
        # own too, because splits would have to be added up afterwards.
        one_image = sum(image_bytes(job)) // (max(job.problem.batch, 1) * shape.groups)
        while True:
            chunking = self.chunking(job, config)
            sets, (vectors, inputs, lanes) = math.prod(chunking.channels.sets), chunking.channels.extents
            wants_sets = sets <= HALVES and 4 * chunking.set_bytes > one_image
            output_blocks, input_blocks = vectors // config["vectors"], inputs // config["inputs"]
            if not (chunking.set_bytes > l2 * 5 // 8 or wants_sets) or output_blocks == input_blocks == 1:
                break
            # Each cut copies the other operand again, so the longer side is cut, if it comes out even.
            is_even = output_blocks % 2 == 0 and shape.outputs % (config["vectors"] * lanes) == 0
            cuts_outputs = (
                input_blocks == 1 or (is_even and vectors * lanes >= inputs) or (output_blocks > input_blocks)
            )
            config["output_parts" if cuts_outputs else "input_parts"] *= 2
        is_far = sum(image_bytes(job)) > HALVES * l2 and shape.layout.channels_last
        # Apart, groups each pick a few bytes from every pixel, and one tap is too little work to hide that.
        if "groups" in self.knobs(job):
            lines = max(shape.inputs, shape.outputs) * shape.element.bytes / CACHE_LINE
            joins = is_far and lines <= 2 if shape.taps == 1 else lines <= 1 and job.streams_from_memory
            joins = joins and sets == shape.groups and sets * chunking.set_bytes <= l2 // 4
            config["groups"], sets = (sets, 1) if joins else (1, sets)
        config |= {
            "splits": splits_for(job, sets, self.chunking(job, config).set_bytes),
            "stream": int(sets == 1 and is_far and all(axis.span >= axis.stride for axis in shape.axes)),
        }
        if not config["stream"]:  # a 1x1 kernel's chunk has no borders, so a small one wastes nothing
            shares_l2 = shape.taps == 1 and chunking.set_bytes > l2 // 4
            # A tile's lines of dy, and one of x, stay in L1 for the next tile.
            steps = job.machine.l1 * 3 // 4 // (config["vectors"] * job.target.vector_bytes + CACHE_LINE)
            return self.with_bands(job, config, l2 // 4 if shares_l2 else l2 // 2, steps)
        # The next chunk arrives while this one is summed, and a short one is read from L1.
        pixel_bytes = shape.groups * (shape.inputs + shape.outputs) * shape.element.bytes
        steps = min(max(job.machine.l1 // pixel_bytes, STREAMED_STEPS // 2), STREAMED_STEPS)
        return self.with_bands(
            job, config, min(steps * pixel_bytes * shape.taps, l2 // 4), steps * shape.taps
        )

    def conflict(self, job: Job, config: Config) -> str | None:
        return tiles.tile_conflict(job, _as_product(config)) or super().conflict(job, config)

    def channels_and_tile(self, job: Job, config: Config) -> tuple[Channels, Tile]:
        shape, lanes = self.product(job).geometry, tiles.lanes_for(self.product(job))
        output_parts, blocks = channel_blocks(
            shape.outputs, config["vectors"] * lanes, config["output_parts"]
        )
        input_parts, strips = channel_blocks(shape.inputs, config["inputs"], config["input_parts"])
        together = (
            divisor_at_most(shape.groups, config.get("groups", 1)) if output_parts == input_parts == 1 else 1
        )
        extents = (together * blocks * config["vectors"], strips * config["inputs"], lanes)
        pixels = divisor_at_most(gradient_geometry(job.problem).out[-1], min(config["unroll"], 8))
        tile = Tile(config["vectors"], config["inputs"], config["tap_rows"], config["taps"], pixels)
        return Blocks(shape, (shape.groups // together, output_parts, input_parts), extents), tile

    def _best_tile(self, job: Job) -> Config:
        knobs, product, names = self.knobs(job), self.product(job), ("inputs", "vectors", "taps", "tap_rows")
        every = (
            dict(zip(names, values, strict=True))
            for values in itertools.product(*(knobs[name] for name in names))
        )

        def cycles(tile: Config) -> float:
            splits_lines = tile["vectors"] * job.target.vector_bytes % CACHE_LINE and _is_crowded(product)
            time = 0.0
            for count, taps in pieces(product.geometry.kernel[-1], tile["taps"]):
                items = product.geometry.inputs * taps * tile["tap_rows"]
                time += (
                    count
                    * tiles.step_cycles(product, _as_product(tile | {"taps": taps}), items)
                    / tile["tap_rows"]
                )
            return time * (1.1 if splits_lines else 1)

        most = min(job.target.registers, MOST_REGISTERS)
        fitting = (tile for tile in every if tiles.registers(job, _as_product(tile)) <= most)
        return min((tile for tile in fitting if tile["vectors"] <= MOST_VECTORS), key=cycles)

    def _what_to_stage(self, job: Job, tile: Config) -> str:
        """A copy pays if it is read many times, or if it spares the tiles the borders."""
        shape = job.geometry
        passes_over_dy = self.product(job).geometry.inputs * shape.taps / _as_product(tile)["pixels"]
        if shape.layout.channels_last and shape.inputs < FEW_INPUTS and shape.element.bytes == SUM_BYTES:
            return "x+dy" if _is_crowded(job) else "x" if shape.is_padded and passes_over_dy > 16 else "none"
        if not shape.layout.channels_last or (passes_over_dy > 32 and shape.taps > 1) or is_wide(job):
            return "x+dy"
        if shape.element.bytes < SUM_BYTES:  # a value that is broadcast can't be converted on its way
            return "x+dy"
        if job.target.vector_bytes < CACHE_LINE and _is_crowded(job):  # narrow vectors return to a line
            return "x+dy"
        returns = shape.taps > 1 or job.target.vector_bytes < CACHE_LINE
        return "x" if returns and _is_crowded(job.with_channels(shape.outputs, shape.inputs)) else "none"


def step_cycles(job: Job) -> float:
    """Estimates the time for one position and tap, with the best tile."""
    return tiles.step_cycles(job, tiles.best_tile(job, job.geometry.inputs), job.geometry.inputs)


def is_wide(job: Job) -> bool:
    """Whether many tiles return to a chunk whose pixels, in place, are too far apart to stay in L2."""
    shape, sides = job.geometry, (job.geometry.inputs, job.geometry.outputs)
    is_aliased = any(each * shape.groups * shape.element.bytes % 2048 == 0 for each in sides)
    return min(sides) >= MANY_CHANNELS and (is_aliased or job.target.vector_bytes < CACHE_LINE)


def _is_crowded(job: Job) -> bool:
    """Whether the outputs' pixels lie a multiple of 1 KiB apart, and so in a few of the cache's sets."""
    return job.geometry.outputs * job.geometry.groups * job.geometry.element.bytes % 1024 == 0


def _as_product(tile: Config) -> Config:
    return {"pixels": tile["inputs"] * tile["taps"] * tile["tap_rows"], "vectors": tile["vectors"]}


class PointwiseGradient(DenseGradient):
    """A 1x1 weight gradient, which at stride 1 is a plain matrix product."""

    name = "pointwise"

    def refusal(self, job: Job) -> str | None:
        if not is_plain_product(job.problem):
            return "it is not 1x1 at stride 1 without padding"
        return super().refusal(job)

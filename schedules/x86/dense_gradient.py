"""The weight gradient of wide groups: values of x are broadcast against vectors of dy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from convsmith.ops.geometry import Geometry
from convsmith.ops.signature import Expr
from convsmith.ops.weight_gradient import gradient_geometry
from convsmith.schedules.algorithm import Config, Counts, Job, Knobs
from convsmith.schedules.sizes import ceil_div, divisor_at_most, ladder

from . import tiles
from .gemm import channel_blocks
from .split_k import Channels, SplitKAlgorithm, Tile, splits_for


@dataclass(frozen=True)
class Blocks:
    """A set is a group, a part of its output channels and a part of its input channels."""

    geometry: Geometry
    sets: tuple[int, ...]
    extents: tuple[int, int, int]
    shuffles_inputs = False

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

    def knobs(self, job: Job) -> Knobs:
        shape, tile = job.geometry, tiles.tile_knobs(job, job.geometry.inputs)
        return {
            "inputs": tile["pixels"],
            "vectors": tile["vectors"],
            "output_parts": Counts(ladder(1, ceil_div(shape.outputs, 2 * job.target.lanes))),
            "input_parts": Counts(ladder(1, ceil_div(shape.inputs, 32))),
            "unroll": Counts((1, 2, 4)),
            **super().knobs(job),
        }

    def default(self, job: Job) -> Config:
        shape, l2 = job.geometry, job.machine.l2
        best = tiles.best_tile(job, shape.inputs)
        config = {"inputs": best["pixels"], "vectors": best["vectors"], "output_parts": 1, "input_parts": 1}
        config |= {"unroll": 2, "bands": 1, "splits": 1, "stage": "x+dy", "stream": 0}
        # A set's partial sums stay in L2. Each cut copies the other operand again, so the longer side is cut.
        while (plan := self.plan(job, config)).set_bytes > l2 * 5 // 8:
            vectors, inputs, lanes = plan.channels.extents
            if vectors == config["vectors"] and inputs == config["inputs"]:
                break
            cuts_outputs = vectors > config["vectors"] and (
                vectors * lanes >= inputs or inputs == config["inputs"]
            )
            config["output_parts" if cuts_outputs else "input_parts"] *= 2
        sets = math.prod(plan.channels.sets)
        config |= {"splits": splits_for(job, sets), "stream": int(sets == 1 and job.streams_from_memory)}
        return self.with_bands(job, config, l2 // 3)

    def conflict(self, job: Job, config: Config) -> str | None:
        tile = {"pixels": config["inputs"], "vectors": config["vectors"]}
        return tiles.tile_conflict(job, tile) or super().conflict(job, config)

    def channels_and_tile(self, job: Job, config: Config) -> tuple[Channels, Tile]:
        shape, lanes = gradient_geometry(job.problem), tiles.lanes_for(job)
        output_parts, blocks = channel_blocks(
            shape.outputs, config["vectors"] * lanes, config["output_parts"]
        )
        input_parts, strips = channel_blocks(shape.inputs, config["inputs"], config["input_parts"])
        extents = (blocks * config["vectors"], strips * config["inputs"], lanes)
        tile = Tile(
            config["vectors"],
            config["inputs"],
            1,
            1,
            divisor_at_most(shape.out[-1], min(config["unroll"], 8)),
        )
        return Blocks(shape, (shape.groups, output_parts, input_parts), extents), tile


class PointwiseGradient(DenseGradient):
    """At stride 1 a plain matrix product, whose operands need no copy."""

    name = "pointwise"

    def refusal(self, job: Job) -> str | None:
        if any(
            (axis.kernel, axis.stride, axis.before, axis.out) != (1, 1, 0, axis.size)
            for axis in job.geometry.axes
        ):
            return "it is not 1x1 at stride 1 without padding"
        return super().refusal(job)

    def default(self, job: Job) -> Config:
        config, shape = super().default(job), job.geometry
        if not shape.layout.channels_last:
            return config
        # In place, pixels of x that are a multiple of 1 KiB apart would crowd into a few of the cache's sets.
        return config | {"stage": "none" if shape.inputs * shape.groups % 256 else "x"}

"""The weight gradient the other way round: values of dy are broadcast against vectors of x.

That fills the vectors where outputs are few, and a 1x1 kernel's sums already lie as the result does.

for split, set of channels:    tasks
    for chunk:
        copy its x and dy, if asked to
        for tile of input vectors, outputs and taps:
            for position:
                accumulators[tile] += x[position + tap, vector] * dy[position, output]
            partial += sums
for set, output:    tasks
    add up the splits, apply the epilogue, and store
"""

import math
from collections.abc import Sequence

from convsmith.core.elements import SUM_BYTES
from convsmith.core.hardware import CACHE_LINE
from convsmith.ops.stages import Expr
from convsmith.schedules.algorithm import Config, Job
from convsmith.schedules.sizes import ceil_div

from .costs import waste
from .dense_gradient import Blocks, DenseGradient, is_wide, step_cycles
from .split_k import FEW_STEPS, TINY_IMAGE, Channels, Tile
from .winograd_gradient import WinogradGradient
from .work import MANY_RUNS, even_out

MAX_TAPS = 64
SHORT_SUM = 256  # positions


class SwappedBlocks(Blocks):
    """Blocks whose geometry has the input and output channels swapped."""

    lanes_are_inputs = True

    @property
    def spans(self) -> tuple[int, int]:
        return super().spans[::-1]

    def starts(self, which: Sequence[Expr]) -> tuple[Expr, Expr, Expr]:
        dy, x, _ = super().starts(which)
        return x, dy, x - which[0] * self.geometry.outputs

    def factors(self, vector: Expr, input: Expr, lane: Expr) -> tuple[Expr, Expr]:
        return super().factors(vector, input, lane)[::-1]


class InputLanesGradient(DenseGradient):
    name = "input_lanes"
    joins_groups = False

    def refusal(self, job: Job) -> str | None:
        if job.geometry.taps > MAX_TAPS:
            return f"the kernel has more than {MAX_TAPS} taps"
        return super().refusal(job)

    def is_preferred(self, job: Job) -> bool:
        shape, lanes = job.geometry, job.target.lanes
        is_quicker = shape.inputs >= lanes and step_cycles(self.product(job)) < 0.9 * step_cycles(job)
        if shape.taps > 1:
            return shape.inputs >= lanes >= 2 * shape.outputs or (
                is_quicker and not WinogradGradient().claims(job)
            )
        gain = waste((shape.outputs, lanes)) - waste((shape.inputs, lanes))
        return (
            gain > 0
            or is_quicker
            or (gain > -0.05 and _positions(job) <= 4 * SHORT_SUM and shape.inputs >= 2 * lanes)
        )

    def default(self, job: Job) -> Config:
        """A short sum is one chunk, whose tiles go straight to the result."""
        config, shape, positions = super().default(job), job.geometry, _positions(job)
        if shape.taps > 1 or positions > SHORT_SUM:
            return config
        is_ready = (
            shape.layout.channels_last
            and job.problem.dtype == "float32"
            and (job.target.vector_bytes >= CACHE_LINE or positions < FEW_STEPS)
        )
        tasks = even_out(shape.groups)
        whole = config | {
            "inputs": min(config["inputs"], positions),
            "output_parts": tasks,
            "input_parts": ceil_div(2 * positions * shape.inputs * shape.element.bytes, job.machine.l2),
            "bands": 1,
            "splits": 1,
            "stream": 0,
            "stage": "none" if is_ready else config["stage"],
        }
        if positions < FEW_STEPS:  # the stores decide, so each task takes whole rows of the result
            tasks = ceil_div(MANY_RUNS // 2, shape.groups)
            whole |= {"input_parts": tasks, "output_parts": ceil_div(tasks, shape.outputs)}
        elif is_wide(job) and positions > TINY_IMAGE:  # each copy takes a quarter of L2
            x_parts, dy_parts = (
                ceil_div(4 * SUM_BYTES * positions * channels, job.machine.l2)
                for channels in (shape.inputs, shape.outputs)
            )
            whole |= {"stage": "x+dy", "output_parts": max(x_parts, tasks), "input_parts": dy_parts}
        whole |= {"images": job.problem.batch} if "images" in config else {}
        return whole if self.chunking(job, whole).stores_tiles else config

    def product(self, job: Job) -> Job:
        return job.with_channels(job.geometry.outputs, job.geometry.inputs)

    def channels_and_tile(self, job: Job, config: Config) -> tuple[Channels, Tile]:
        blocks, tile = super().channels_and_tile(job, config)
        return SwappedBlocks(self.product(job).geometry, blocks.sets, blocks.extents), tile


def _positions(job: Job) -> int:
    return max(job.problem.batch, 1) * math.prod(job.geometry.out)

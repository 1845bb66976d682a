"""The weight gradient the other way round: values of dy are broadcast against vectors of x.

That fills the vectors where outputs are few, and a 1x1 kernel's sums already lie as the result does.

for split, set of channels:    tasks
    for chunk:
        copy its x and dy, if asked to
        for tile of input vectors, outputs and taps:
            for position:
                sums[tile] += x[position + tap, vector] * dy[position, output]
            partial += sums
for set, output:    tasks
    add up the splits, finish and store
"""

from collections.abc import Sequence

from convsmith.ops.stages import Expr
from convsmith.schedules.algorithm import Config, Job

from .dense_gradient import Blocks, DenseGradient
from .split_k import Channels, Tile

MAX_TAPS = 64


class SwappedBlocks(Blocks):
    """Its geometry has the inputs for outputs, and the reverse."""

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

    def refusal(self, job: Job) -> str | None:
        if job.geometry.taps > MAX_TAPS:
            return f"the kernel has more than {MAX_TAPS} taps"
        return super().refusal(job)

    def is_preferred(self, job: Job) -> bool:
        shape, lanes = job.geometry, job.target.lanes
        return shape.inputs >= lanes and (shape.taps == 1 or 2 * shape.outputs <= lanes)

    def product(self, job: Job) -> Job:
        return job.with_channels(job.geometry.outputs, job.geometry.inputs)

    def channels_and_tile(self, job: Job, config: Config) -> tuple[Channels, Tile]:
        blocks, tile = super().channels_and_tile(job, config)
        return SwappedBlocks(self.product(job).geometry, blocks.sets, blocks.extents), tile

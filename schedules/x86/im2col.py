"""im2col + GEMM: each task copies the windows of a block of pixels side by side, then multiplies."""

from tvm import te
from tvm.s_tir import Schedule

from convsmith.ops.signature import Expr, opaque
from convsmith.schedules.algorithm import Job
from convsmith.schedules.sizes import round_up
from convsmith.targets import hints

from . import rewrites
from .bands import Bands
from .gemm import GemmAlgorithm, Plan, Term, Window
from .rewrites import Loop


class Im2col(GemmAlgorithm):
    name = "im2col"

    def refusal(self, job: Job) -> str | None:
        if job.geometry.is_spread:
            return "the columns of a strided data gradient would be mostly zeros"
        return super().refusal(job)

    def band_bytes(self, job: Job, bands: Bands) -> int:
        return bands.length * job.geometry.taps * job.geometry.inputs * self.arithmetic(job).x_bytes

    def has_ragged_rows(self, job: Job) -> bool:
        return False

    def merges_rows(self, job: Job) -> bool:
        """Where a row of the window is contiguous in x, it is copied as one run."""
        shape = job.geometry
        return shape.layout.channels_last and shape.groups == 1 and shape.axes[-1].dilation == 1

    def window(self, plan: Plan, job: Job) -> Window:
        shape, lead = job.geometry, len(plan.tasks)
        *taps, steps, depth = plan.reduction

        def column(*index: Expr) -> Expr:
            (image, *band, group), (item, *rows, run) = index[:lead], index[lead:]
            window, channel = plan.taps_and_channel([*rows, 0, run])
            position = [
                at * axis.stride + tap * axis.dilation - axis.before
                for axis, at, tap in zip(shape.axes, plan.bands.coordinates(band, item), window, strict=True)
            ]
            inside = [*plan.bands.exists(band, item), window[-1] < shape.kernel[-1]]
            return plan.read_input(image, group, channel, position, *inside)

        columns = te.compute(
            (*plan.tasks, plan.bands.length, *taps, round_up(steps * depth, depth)), column, "columns"
        )

        def read(term: Term) -> Expr:
            *rows, run = (*term.taps, term.channel)
            if plan.merged:
                run += rows.pop() * shape.inputs
            return columns(*term.task, *map(opaque, (term.item, *rows, run)))

        return read

    def place_stages(self, sch: Schedule, task: Loop, plan: Plan, job: Job) -> None:
        *_, innermost_tap, run = rewrites.compute_at(sch, "columns", task)
        rewrites.copy_in_vectors(sch, [], run, job.target.lanes * 4 // plan.conv.arithmetic.x_bytes)
        rewrites.specialize(sch, innermost_tap, on=hints.INTERIOR)

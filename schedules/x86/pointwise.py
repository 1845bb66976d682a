"""1x1 convolution: a plain matrix product over all the pixels of an image, which are read in place."""

from collections.abc import Sequence

from tvm import te
from tvm.s_tir import Schedule

from convsmith.ops.signature import Expr, opaque
from convsmith.schedules.algorithm import Job
from convsmith.schedules.sizes import round_up

from . import rewrites
from .bands import Bands
from .gemm import GemmAlgorithm, Plan, Window, can_read_in_place
from .rewrites import Loop


class Pointwise(GemmAlgorithm):
    name = "pointwise"

    def refusal(self, job: Job) -> str | None:
        if job.geometry.taps > 1:
            return "the kernel is larger than one pixel"
        if job.geometry.is_padded:
            return "the input is padded"
        return super().refusal(job)

    def is_preferred(self, job: Job) -> bool:
        # Strided channels-first pixels would be gathered one by one; `direct` transposes whole rows.
        return not (job.geometry.layout.channels_first and self._skips_pixels(job))

    def band_bytes(self, job: Job, bands: Bands) -> int:
        return bands.length * job.geometry.inputs * self.arithmetic(job).x_bytes

    def has_ragged_rows(self, job: Job) -> bool:
        return can_read_in_place(job) and self._skips_pixels(job)

    def window(self, plan: Plan, job: Job) -> Window:
        if can_read_in_place(job):
            return plan.in_place

        def pixel(image: Expr, *index: Expr) -> Expr:
            *band, group, item, channel = index
            steps: Sequence[Expr] = plan.bands.coordinates(band, item)
            position = [reach.first_input(at) for reach, at in zip(plan.bands.reaches, steps, strict=True)]
            return plan.read_input(image, group, channel, position, *plan.bands.exists(band, item))

        channels = round_up(job.geometry.inputs, plan.conv.arithmetic.depth)
        staged = te.compute((*plan.tasks, plan.bands.length, channels), pixel, "staged")
        return lambda term: staged(*term.task, opaque(term.item), opaque(term.channel))

    def place_stages(self, sch: Schedule, task: Loop, plan: Plan, job: Job) -> None:
        if not can_read_in_place(job):
            rewrites.copy_pixels(sch, "staged", task, job.geometry.layout, job.target.lanes)

    def _skips_pixels(self, job: Job) -> bool:
        return any(axis.stride > 1 or axis.out * axis.stride != axis.size for axis in job.geometry.axes)

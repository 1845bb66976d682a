"""Images with 1 to 4 channels. A row of the window is one run of the sum, and the copy ignores channels.

for image, band, part of the channels:    tasks
    staged[rows, columns * channels] = x or padding
    for block of channels, strip of pixels:
        for row of taps, value in that row:
            accumulators[pixels, vectors] += staged[row, pixel * stride * channels + value] * w[vector]
        apply the epilogue, and store the tile
"""

import functools

from tvm.s_tir import Schedule

from convsmith.core.elements import SUM_BYTES
from convsmith.ops.staging import stage_planes, stage_rows
from convsmith.schedules.algorithm import Config, Job

from . import rewrites
from .bands import Reach, flat_axes_for_staging
from .gemm import GemmAlgorithm, Product, Window, can_read_in_place
from .rewrites import Loop

MAX_CHANNELS, MAX_RUN = 4, 48


class FirstLayer(GemmAlgorithm):
    name = "first_layer"

    def refusal(self, job: Job) -> str | None:
        shape = job.geometry
        if shape.groups > 1 or shape.inputs > MAX_CHANNELS:
            return f"the input has groups or more than {MAX_CHANNELS} channels"
        if shape.axes[-1].dilation > 1 or shape.is_spread:
            return "the taps of a row are not neighbours"
        if shape.kernel[-1] * shape.inputs > MAX_RUN:
            return f"a row of the window holds more than {MAX_RUN} values"
        return super().refusal(job)

    def flat_axes(self, job: Job) -> int:
        reaches = [Reach.of(axis) for axis in job.geometry.axes]
        return flat_axes_for_staging(reaches, SUM_BYTES * job.geometry.inputs, job.machine.l2 // 2)

    def merges_rows(self, job: Job) -> bool:
        return True

    def default(self, job: Job) -> Config:
        # One tap at a time: across taps, LLVM would keep the values that neighbours share, and spill.
        return super().default(job) | {"unroll": 1 if self.arithmetic(job).depth > 1 else job.geometry.inputs}

    def copies_input(self, job: Job) -> bool:
        return not can_read_in_place(job)

    def window(self, product: Product, job: Job) -> Window:
        if can_read_in_place(job):
            return product.in_place
        # Floats are broadcast one at a time, so planes can stay planes; a dot product needs neighbours.
        if job.geometry.layout.channels_first and product.conv.arithmetic.depth == 1:
            return product.staged(stage_planes, job.geometry.inputs)
        spare = product.conv.arithmetic.depth - 1
        return product.staged(functools.partial(stage_rows, spare=spare), job.geometry.inputs)

    def place_stages(self, sch: Schedule, task: Loop, product: Product, job: Job) -> None:
        copy = rewrites.compute_at(sch, "staged", task)
        rewrites.copy_in_vectors(sch, [*copy.tasks, *copy.rows][-1:], copy.run, job.target.lanes)

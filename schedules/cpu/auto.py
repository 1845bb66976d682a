"""`auto` on a CPU. It is defined for one image, so that it too takes any batch."""

from tvm.s_tir import Schedule
from tvm.tirx import PrimFunc

from convsmith.schedules import auto
from convsmith.schedules.algorithm import Job
from convsmith.schedules.loops import spatial_loops, stages

from . import rewrites
from .bias_gradient import bias_gradient


class Auto(auto.Auto):
    takes_any_batch = True

    def share_out(self, job: Job, sch: Schedule) -> None:
        for block in stages(sch):
            rewrites.parallelize(sch, *spatial_loops(sch, block))

    def bias_gradient(self, job: Job) -> PrimFunc:
        return bias_gradient(job)

"""`auto` on a GPU."""

from tvm.s_tir import Schedule
from tvm.tirx import PrimFunc

from convsmith.schedules import auto
from convsmith.schedules.algorithm import Job
from convsmith.schedules.loops import stages

from . import rewrites
from .pooled_sums import bias_gradient


class Auto(auto.Auto):
    takes_any_batch = False

    def share_out(self, job: Job, sch: Schedule) -> None:
        for block in stages(sch):
            rewrites.one_item_each(sch, job, block)

    def bias_gradient(self, job: Job) -> PrimFunc:
        return bias_gradient(job)

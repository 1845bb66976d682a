"""`auto` on a GPU."""

from tvm.s_tir import Schedule

from convsmith.schedules import auto
from convsmith.schedules.algorithm import Function, Job
from convsmith.schedules.loops import stages

from . import rewrites
from .pooled_sums import bias_gradient


class Auto(auto.Auto):
    copies_whole_batch = True  # the rules stage tiles of it, and inline it there

    def images(self, job: Job) -> int:
        return job.problem.batch

    def share_out(self, job: Job, sch: Schedule) -> None:
        for block in stages(sch):
            rewrites.one_item_each(sch, job, block)

    def bias_gradient(self, job: Job) -> Function:
        return bias_gradient(job)

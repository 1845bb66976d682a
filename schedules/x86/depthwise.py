"""Depthwise convolution, of any rank and kernel size, with multipliers up to a vector's width."""

from convsmith.schedules.algorithm import Job

from .sliding import SlidingAlgorithm


class Depthwise(SlidingAlgorithm):
    name = "depthwise"

    @staticmethod
    def refuses_groups(job: Job) -> str | None:
        if job.geometry.inputs > 1:
            return f"a group has {job.geometry.inputs} input channels, not 1"
        return SlidingAlgorithm.refuses_groups(job)

"""What decides a CPU kernel's speed, worked out from its config, for the search's cost model."""

import math
from typing import NamedTuple

from convsmith.schedules.algorithm import Features, Job

L2_BYTES_PER_CYCLE, L3_BYTES_PER_CYCLE, MEMORY_BYTES_PER_CYCLE = 48, 20, 6  # for one core


class Costs(NamedTuple):
    """Rough figures. Cycles and traffic are those of all cores together, for the whole batch."""

    cycles: float  # of the register tiles and the transforms, with their tails, if no load waits
    near_bytes: float  # what neighbouring register tiles share, which had better fit L1
    task_bytes: float  # what a task returns to, which had better fit L2
    l2_traffic: float  # bytes into L1
    far_traffic: float  # bytes into L2
    copies: float  # bytes written to workspace
    accumulators: int  # in a register tile
    registers: int
    steps: float  # of the sum, from a tile's clearing to its store
    tails: float  # the share of the tiles' places that holds no output
    tasks: float  # in units of the largest

    def features(self, job: Job, flops: int | None = None) -> Features:
        """Relative to the machine and to the problem's size, so that they carry over to others.

        `flops` is for a step that is no convolution.
        """
        flops = job.problem.flops if flops is None else flops
        machine, least = job.machine, max(flops, 1) / (4 * job.target.lanes)
        imbalance = math.ceil(self.tasks / machine.threads) * machine.threads / self.tasks
        waits = (self.l2_traffic + self.copies) / L2_BYTES_PER_CYCLE + self.far_traffic / L3_BYTES_PER_CYCLE
        figures = {
            "estimate": (self.cycles + waits / 2) * imbalance / least,
            "cycles": self.cycles / least,
            "l1_fill": self.near_bytes / machine.l1,
            "l2_fill": self.task_bytes / machine.l2,
            "l2_traffic": self.l2_traffic / self.cycles,
            "far_traffic": self.far_traffic / self.cycles,
            "copies": self.copies / self.cycles,
            "sums": self.accumulators / (2 * job.target.latency),
            "registers": self.registers / job.target.registers,
            "steps": self.steps,
            "tails": 1 + self.tails,
            "tasks": self.tasks / machine.threads,
            "task_cycles": self.cycles / self.tasks,
            "imbalance": imbalance,
        }
        return {name: math.log2(figure + 1e-3) for name, figure in figures.items()}


def waste(*cuts: tuple[int, int]) -> float:
    """The share of places left empty when each total is cut into pieces of a size."""
    return 1 - math.prod(total / (-(-total // size) * size) for total, size in cuts)


def is_aliased(job: Job) -> bool:
    """Whether the input's pixels lie so far apart that they meet in a few cache sets."""
    return job.geometry.groups * job.geometry.inputs * job.geometry.element.bytes % 1024 == 0


def image_bytes(job: Job) -> tuple[int, int]:
    """Returns the bytes of the input and of the result, or in a weight gradient those of x and dy."""
    shape, channels = job.geometry, max(job.problem.batch, 1) * job.geometry.groups
    x = channels * shape.inputs * math.prod(axis.size for axis in shape.axes) * shape.element.bytes
    return x, channels * shape.outputs * math.prod(shape.out) * 4

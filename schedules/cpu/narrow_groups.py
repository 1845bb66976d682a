"""Groups too narrow to fill a vector. Each input vector is shuffled so that every lane sees its own group.

for image, box, sweep of vectors:    tasks, as are the rows and strips
    copy the box's input, if asked to
    for row, strip of pixels, vector:
        for row of taps, input channel of the group:
            for input pixel:    unrolled
                accumulators[pixels that see it] += shuffle(x[input pixel]) * w[tap]
        apply the epilogue, and store the strip
"""

import math

from convsmith.schedules.algorithm import Job

from .sliding import SlidingAlgorithm
from .winograd import Winograd

MAX_INPUTS = 32
WINOGRAD_CHANNELS, WINOGRAD_PIXELS = 16, 400  # with fewer, its transforms cost more than it saves


class NarrowGroups(SlidingAlgorithm):
    name = "narrow_groups"

    @staticmethod
    def refuses_groups(job: Job) -> str | None:
        if job.geometry.groups == 1:
            return "there is only one group"
        if not 1 < job.geometry.inputs <= MAX_INPUTS:
            return f"a group has {job.geometry.inputs} input channels, not 2 to {MAX_INPUTS}"
        return SlidingAlgorithm.refuses_groups(job)

    def is_preferred(self, job: Job) -> bool:
        """A large enough group is an ordinary convolution, which may take fewer products."""
        shape = job.geometry
        is_large = (
            min(shape.inputs, shape.outputs) >= WINOGRAD_CHANNELS and math.prod(shape.out) >= WINOGRAD_PIXELS
        )
        return super().is_preferred(job) and not (
            is_large and not shape.element.is_integer and Winograd().claims(job)
        )

"""The weight gradient of a depthwise convolution, with any multiplier.

work-group: split, chunk of taps, set of channels
    item: strip of positions, vector
        for step, column:
            sums[taps] += x[position + tap] * dy[position]
    pool the items' sums in local memory, and store the split's; a second launch adds them up
"""

from collections.abc import Sequence

from convsmith.ops.stages import Expr, where
from convsmith.ops.weight_gradient import WeightGradient, gradient_geometry, gradient_images
from convsmith.schedules.algorithm import Algorithm, Config, Job, Knobs, Scheduled

from . import pooled_sums, split_k


class DepthwiseGradient(Algorithm):
    name = "depthwise"
    directions = ("backward_weight",)
    is_atomic = False

    def refusal(self, job: Job) -> str | None:
        if job.geometry.inputs > 1:
            return "each output reads more than one channel"
        return split_k.atomic_refusal(job) if self.is_atomic else None

    def knobs(self, job: Job) -> Knobs:
        return pooled_sums.knobs(job)

    def default(self, job: Job) -> Config:
        return _sums(job).default()

    def conflict(self, job: Job, config: Config) -> str | None:
        return _sums(job).conflict(config)

    def schedule(self, job: Job, config: Config) -> Scheduled:
        gradient = WeightGradient(job.problem)

        def term(image: Expr, channel: Expr, position: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
            at = gradient.input_position(position, taps)
            x = gradient.padded(gradient.x, image, channel // job.geometry.outputs, at).astype("float32")
            dy = gradient.padded(gradient.dy, image, channel, position).astype("float32")
            # Past a row's end dy is 0, which would not cancel a NaN in x.
            return where([position[-1] < gradient.geometry.out[-1]], x) * dy

        run = _sums(job).schedule(gradient, term, config, self.is_atomic)
        return Scheduled({"run": run, "bias": pooled_sums.bias_gradient(job)})


class AtomicDepthwiseGradient(DepthwiseGradient):
    name, is_atomic = "depthwise_atomic", True


def _sums(job: Job) -> pooled_sums.PooledSums:
    shape = gradient_geometry(job.problem)
    return pooled_sums.PooledSums(job, (max(gradient_images(job.problem), 1), *shape.out), shape.kernel)

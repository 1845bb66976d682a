"""The last resort for weight gradients: one vector of sums at a time, in place, with no workspace."""

from collections.abc import Sequence

from tvm import te

from convsmith.ops.signature import Expr, reduce_axes, unravel, where
from convsmith.ops.weight_gradient import WeightGradient, gradient_images
from convsmith.schedules.algorithm import Algorithm, Config, Function, Job, Knobs, Scheduled
from convsmith.schedules.loops import loops_of
from convsmith.schedules.sizes import ceil_div

from . import rewrites, tiles
from .bias_gradient import bias_gradient

RUN = 256  # terms that are summed in float32 before they join the float64 total


class GeneralGradient(Algorithm):
    name = "general"
    directions = ("backward_weight",)

    def knobs(self, job: Job) -> Knobs:
        return {}

    def default(self, job: Job) -> Config:
        return {}

    def schedule(self, job: Job, config: Config) -> Scheduled:
        gradient, lanes = WeightGradient(job.problem), tiles.lanes_for(job)
        shape = gradient.geometry
        *lead, width = shape.out
        run = min(width, RUN)
        extents = (shape.groups, ceil_div(shape.outputs, lanes), shape.inputs * shape.taps, lanes)
        runs = (max(gradient_images(job.problem), 1), *lead, ceil_div(width, run))
        (step,), levels = reduce_axes("step", [run]), reduce_axes("run", runs)

        def run_sum(group: Expr, vector: Expr, column: Expr, *index: Expr) -> Expr:
            image, *outputs, lane = index
            outputs[-1] = outputs[-1] * run + step
            input, *taps = unravel(column, (shape.inputs, *shape.kernel))
            x = gradient.padded(
                gradient.x, image, group * shape.inputs + input, gradient.input_position(outputs, taps)
            )
            dy = gradient.padded(gradient.dy, image, group * shape.outputs + vector * lanes + lane, outputs)
            return te.sum(where([outputs[-1] < width], x) * dy, step)

        def place(
            group: Expr, vector: Expr, column: Expr, lane: Expr
        ) -> tuple[Sequence[Expr], Sequence[Expr]]:
            return (group * shape.outputs + vector * lanes + lane, column), [
                vector * lanes + lane < shape.outputs
            ]

        sums = te.compute((*extents[:3], *runs, lanes), run_sum, "sums")
        total = te.compute(
            extents, lambda *i: te.sum(sums(*i[:3], *levels, i[3]).astype("float64"), levels), "total"
        )
        gradient.write(extents, total, place)

        sch = rewrites.start(gradient.run)
        *tasks, lane = loops_of(sch, "result")
        rewrites.parallelize(sch, *tasks)
        total_lane, *outer = rewrites.compute_at(sch, "total", tasks[-1], local=True)[3:]
        sch.reorder(*outer, total_lane)
        sum_lane, inner = rewrites.compute_at(sch, "sums", outer[-1], local=True)[-2:]
        sch.reorder(inner, sum_lane)
        for loop in (lane, total_lane, sum_lane):
            sch.vectorize(loop)
        sch.decompose_reduction(sch.get_sblock("sums"), inner)
        sch.decompose_reduction(sch.get_sblock("total"), outer[0])
        return Scheduled({"run": Function(gradient.run, sch), "bias": bias_gradient(job, in_workspace=False)})

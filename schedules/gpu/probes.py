"""Kernels that only multiply, or only copy as many bytes as a problem moves, to measure a device's limits."""

import math

from tvm import te
from tvm.s_tir import Schedule

from convsmith.core.problem import operand_bytes
from convsmith.ops.signature import Signature, Slot, ravel, reduce_axes
from convsmith.schedules.algorithm import Config, Function, Job, Probe, Scheduled
from convsmith.schedules.loops import loops_of, unroll
from convsmith.schedules.sizes import ceil_div

from . import rewrites

STEPS, ROWS, VECTORS = 1024, 4, 2


class ArithmeticProbe(Probe):
    """A register tile for each item, in float32. Tensor cores and dp4a can pass this limit."""

    name = "arithmetic_probe"

    def operations(self, job: Job) -> int:
        return 2 * STEPS * math.prod(self._shape(job))

    def schedule(self, job: Job, config: Config) -> Scheduled:
        signature, shape, (k,) = Signature(), self._shape(job), reduce_axes("k", [STEPS])
        x = signature.operand("x", (STEPS, ROWS), "float32", Slot.FIRST)
        w = signature.operand("w", (16, *shape[3:]), "float32", Slot.SECOND)
        sums = te.compute(shape, lambda g, i, r, v, lane: te.sum(x[k, r] * w[i % 16, v, lane], k), "sums")
        out = signature.operand("out", shape[1:], "float32", Slot.OUT)
        signature.scatter(te.compute(shape, lambda *i: sums(*i), "result"), out, lambda _, *i: (i, []))
        sch = Schedule(signature.function())
        group, item, row, vector, lane = loops_of(sch, "result")
        rewrites.launch(sch, group, x=item)
        unroll(sch, row, vector)
        sch.vectorize(lane)
        row, vector, lane, step = rewrites.compute_at(sch, "sums", item)[2:]
        rewrites.in_registers(sch, "sums", [step], [row, vector], lane)
        return Scheduled({"run": Function(signature, sch)})

    def _shape(self, job: Job) -> tuple[int, ...]:
        return (
            16 * job.device.limits.units,
            rewrites.usual_items(job),
            ROWS,
            VECTORS,
            rewrites.usual_lanes(job, 16),
        )


class MemoryProbe(Probe):
    """A plain copy, one vector an item, that reads half of the operands' bytes and writes the other half."""

    name = "memory_probe"

    def configs(self, job: Job) -> list[Config]:
        """Some runtimes vectorize across items, and are slowed down by items that are vectors."""
        return [{"lanes": lanes} for lanes in (1, 4, 16) if lanes in rewrites.lane_counts(job)]

    def schedule(self, job: Job, config: Config) -> Scheduled:
        signature, lanes = Signature(), config["lanes"]
        vectors = ceil_div(sum(operand_bytes(job.problem)), 8 * lanes)
        source = signature.operand("source", (vectors, lanes), "float32", Slot.FIRST)
        out, items = (
            signature.operand("out", (vectors, lanes), "float32", Slot.OUT),
            rewrites.flat_items(job, vectors),
        )
        copy = te.compute((*items, lanes), lambda *i: source[ravel(i[:2], items), i[2]], "result")
        signature.scatter(
            copy, out, lambda *i: ((ravel(i[:2], items), i[2]), [ravel(i[:2], items) < vectors])
        )
        sch = Schedule(signature.function())
        group, item, lane = loops_of(sch, "result")
        rewrites.launch(sch, group, x=item)
        sch.vectorize(lane)
        return Scheduled({"run": Function(signature, sch)})

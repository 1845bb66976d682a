"""Functions that only multiply, or only move a problem's bytes, to measure what the machine can do."""

from tvm import te, tirx

from convsmith.core.problem import operand_bytes
from convsmith.ops.signature import Expr, Signature, Slot, reduce_axes
from convsmith.schedules.algorithm import Config, Function, Job, Probe, Scheduled
from convsmith.schedules.loops import loops_of, split, unroll
from convsmith.schedules.sizes import ceil_div

from . import rewrites, tiles

STEPS, REPEATS = 64, 1000  # few enough steps for the operands to stay in L1
WORDS_A_TASK = 2048


class ArithmeticProbe(Probe):
    """One register tile for each thread, over and over, in the arithmetic that dense kernels use."""

    name = "arithmetic_probe"

    def operations(self, job: Job) -> int:
        tile, depth = self._tile(job), tiles.arithmetic_for(job).depth
        return 2 * job.machine.threads * REPEATS * STEPS * depth * tile.pixels * tile.channels

    def schedule(self, job: Job, config: Config) -> Scheduled:
        tile, kind, signature = self._tile(job), tiles.arithmetic_for(job), Signature()
        x = signature.operand("x", (STEPS, tile.pixels, kind.depth), kind.x, Slot.FIRST)
        w = signature.operand("w", (STEPS, tile.channels, kind.depth), kind.w, Slot.SECOND)
        k = reduce_axes("k", (REPEATS, STEPS, kind.depth))
        shape = (job.machine.threads, tile.pixels, tile.channels)
        sums = te.compute(
            shape, lambda _, p, c: te.sum(kind.product(x[k[1], p, k[2]], w[k[1], c, k[2]]), k), "sums"
        )
        out = signature.operand("out", shape[1:], kind.sums, Slot.OUT)
        signature.scatter(te.compute(shape, lambda *i: sums(*i), "result"), out, lambda _, *i: (i, []))
        sch = rewrites.start(signature)
        thread, pixel, channel = loops_of(sch, "result")
        rewrites.parallelize(sch, thread)
        pixels, channels, repeats, steps, depth = rewrites.compute_at(sch, "sums", thread, local=True)[1:]
        tiles.multiply_tile(sch, "sums", [repeats], [pixels, channels, steps, depth], tile, 1)
        vector, lane = split(sch, channel, tile.lanes)
        unroll(sch, pixel, vector)
        sch.vectorize(lane)
        return Scheduled({"run": Function(signature, sch)})

    def _tile(self, job: Job) -> tiles.Tile:
        return tiles.Tile(6, job.target.registers // 8, job.target.lanes)


class MemoryProbe(Probe):
    """Reads both operands once and writes the result once, from whichever cache they fit."""

    name = "memory_probe"

    def schedule(self, job: Job, config: Config) -> Scheduled:
        lanes, signature = job.target.lanes, Signature()
        words = [size // 4 for size in operand_bytes(job.problem)]
        tasks = max(ceil_div(sum(words), WORDS_A_TASK), 1)
        vectors = [max(ceil_div(count, tasks * lanes), 1) for count in words]
        used = [max(count // lanes, 1) for count in words]
        totals = []
        for name, slot in (("first", Slot.FIRST), ("second", Slot.SECOND)):
            operand, (k,) = (
                signature.operand(name, (used[slot], lanes), "int32", slot),
                reduce_axes("k", [vectors[slot]]),
            )
            totals.append(_total(operand, tasks, k, vectors[slot], used[slot]))
        out = signature.operand("out", (used[2], lanes), "int32", Slot.OUT)
        result = te.compute(
            (tasks, vectors[2], lanes), lambda t, _, i: totals[0][t, i] + totals[1][t, i], "result"
        )
        signature.scatter(
            result, out, lambda t, v, i: ((t * vectors[2] + v, i), [t * vectors[2] + v < used[2]])
        )
        sch = rewrites.start(signature)
        task, _, lane = loops_of(sch, "result")
        rewrites.parallelize(sch, task)
        sch.vectorize(lane)
        for total in totals:
            _, lane, step = rewrites.compute_at(sch, total.op.name, task, local=True)
            sch.reorder(step, lane)
            sch.vectorize(lane)
            sch.decompose_reduction(sch.get_sblock(total.op.name), step)
        return Scheduled({"run": Function(signature, sch)})


def _total(operand: te.Tensor, tasks: int, k: Expr, vectors: int, used: int) -> te.Tensor:
    def add_up(task: Expr, lane: te.Tensor) -> te.Tensor:
        return te.sum(operand[tirx.min(task * vectors + k, used - 1), lane], k)

    return te.compute((tasks, operand.shape[1]), add_up, f"{operand.op.name}_total")

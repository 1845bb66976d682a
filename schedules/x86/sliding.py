"""Convolution in which a vector's lanes belong to different groups, so nothing is broadcast.

A strip of output pixels stays in registers while the window slides along it. Each input vector is loaded
once for a row of taps and added to every pixel that sees it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te
from tvm.s_tir import Schedule

from convsmith.ops.arithmetic import BYTE_QUADS, FLOAT, SHORT_PAIRS, WIDENED, Arithmetic
from convsmith.ops.convolution import Convolution, Element
from convsmith.ops.geometry import Geometry
from convsmith.ops.signature import Expr, reduce_axes, where
from convsmith.ops.staging import Corner, Piece, stage_pixels
from convsmith.schedules.algorithm import Algorithm, Config, Counts, Job, Knobs, Scheduled
from convsmith.schedules.loops import Loop, extent, loops_of, repeat_for_weight_passes, split, unroll
from convsmith.schedules.sizes import ceil_div, divisor_at_most, divisors, pieces, round_up
from convsmith.targets import hints

from . import rewrites, tiles
from .boxes import Boxes, band_counts, inputs_under, relative
from .lanes import GroupLanes
from .work import MAX_STAGED_BYTES

MAX_UNROLLED_TAPS, TAP_CHUNK = 32, 16  # a longer row of taps is unrolled a chunk at a time
MAX_REPEATED_TAPS = 9  # a window this small has code for each of its rows, which lets their loads overlap


@dataclass(frozen=True)
class Plan:
    """A task computes a box of outputs for one sweep of neighbouring vectors."""

    geometry: Geometry
    arithmetic: Arithmetic
    lanes: GroupLanes
    boxes: Boxes

    @property
    def tap_chunk(self) -> int:
        taps = self.geometry.kernel[-1]
        return taps if taps <= MAX_UNROLLED_TAPS else TAP_CHUNK

    @property
    def input_bytes(self) -> int:
        return math.prod(self.boxes.input_sizes) * self.lanes.sweep_inputs * self.arithmetic.x_bytes


class SlidingAlgorithm(Algorithm):
    @staticmethod
    def refuses_groups(job: Job) -> str | None:
        if job.geometry.outputs > job.target.lanes:
            return f"a group's {job.geometry.outputs} output channels fill more than one vector"
        return None

    def refusal(self, job: Job) -> str | None:
        if refusal := self.refuses_groups(job):
            return refusal
        smallest = {"pixels": self._strips(job)[-1], "bands": 1 << 62, "sweep": 1}
        if _must_stage(job) and (needed := _plan(job, smallest).input_bytes) > MAX_STAGED_BYTES:
            return f"the windows of one row cover {needed >> 20} MiB"
        return super().refusal(job)

    def is_preferred(self, job: Job) -> bool:
        """Groups with many inputs and few outputs leave most lanes idle; `col2im` fills them with taps."""
        shape = job.geometry
        return 4 * _lanes(job, 1).used >= job.target.lanes or shape.inputs < 4 or shape.kernel[-1] == 1

    def knobs(self, job: Job) -> Knobs:
        shape, vectors = job.geometry, _lanes(job, 1).vectors
        sweeps = divisors(vectors)
        knobs: Knobs = {
            "pixels": self._strips(job),
            "bands": band_counts(shape.axes, job.machine.threads),
            "sweep": Counts(sweeps[:5] + sweeps[5:][-2:]),
            "stage": (1,) if _must_stage(job) else (0, 1),
            "stream": ("none", "x", "x+y") if shape.layout.channels_last and shape.rank > 1 else ("none",),
        }
        return knobs | ({"unroll": Counts((1, 2, 4))} if shape.inputs > 1 else {})

    def default(self, job: Job) -> Config:
        shape, threads = job.geometry, job.machine.threads
        stage = _must_stage(job) or (shape.quantized and _arithmetic(job) == SHORT_PAIRS)
        config: Config = {"pixels": min(self._strips(job), key=lambda pixels: _row_cycles(job, pixels))}
        vectors = _lanes(job, 1).vectors
        # A narrow sweep keeps the window's rows in L1, but from memory whole pixels stream best.
        lines = 4 if stage and not shape.layout.channels_first else 2
        sweep = 1 if shape.layout.channels_first else divisor_at_most(vectors, lines * 16 // job.target.lanes)
        if job.streams_from_memory and not stage:
            sweep = vectors
        config |= {
            "sweep": sweep,
            "stage": int(stage),
            "stream": "x+y" if job.streams_from_memory and shape.rank > 1 else "none",
        }
        counts = self.knobs(job)["bands"]
        smallest = _plan(job, config | {"bands": counts[-1]}).input_bytes
        for bands in counts:
            plan = _plan(job, config | {"bands": bands})
            tasks = plan.boxes.count * plan.lanes.sweeps
            is_balanced = tasks % threads == 0 or tasks >= 8 * threads
            if is_balanced and (not stage or plan.input_bytes <= max(job.machine.l2 // 8, 3 * smallest)):
                break
        return config | {"bands": bands} | ({"unroll": 1} if shape.inputs > 1 else {})

    def conflict(self, job: Job, config: Config) -> str | None:
        if config["stage"] and (needed := _plan(job, config).input_bytes) > 4 * MAX_STAGED_BYTES:
            return f"a box reads {needed >> 20} MiB"
        return None

    def schedule(self, job: Job, config: Config) -> Scheduled:
        plan, shape = _plan(job, config), job.geometry
        conv = Convolution(job.problem, plan.arithmetic)
        _define(conv, plan, config["stage"])

        sch = rewrites.start(conv.run, conv.y)
        loops = loops_of(sch, "result")
        tasks, (*rows, column, vector, lane) = loops[: shape.rank + 2], loops[shape.rank + 2 :]
        strip, pixel = split(sch, column, config["pixels"])
        sch.reorder(strip, vector, pixel, lane)
        rewrites.parallelize(sch, *tasks)
        rewrites.specialize(sch, *rows[-1:], strip)

        sums = rewrites.compute_at(sch, "sums", vector, local=True)[len(loops) - 3 :]
        if config["stage"]:
            rewrites.copy_pixels(sch, "staged", tasks[-1], shape.layout, job.target.lanes)
        pixels, unit, lanes, passes, *tap_rows, chunk, inputs, taps, depth = sums
        steps, step = split(sch, inputs, divisor_at_most(extent(sch, inputs), config.get("unroll", 1)))
        sch.reorder(unit, passes, *tap_rows, chunk, steps, step, taps, pixels, lanes, depth)
        unroll(sch, step, taps, pixels)
        rewrites.accumulate_in_registers(sch, "sums", passes, lanes, depth)
        sch.annotate(taps, hints.WAVEFRONT, [shape.axes[-1].dilation, shape.axes[-1].stride])
        repeat_for_weight_passes(sch, passes, plan.arithmetic)
        rewrites.specialize(sch, *tap_rows, chunk, on=hints.ANY)  # rows of padding are skipped
        is_small = math.prod(shape.kernel[-2:]) <= MAX_REPEATED_TAPS and shape.inputs == plan.arithmetic.depth
        if tap_rows and is_small:
            sch.annotate(tap_rows[-1], hints.REPEAT, 1)
        if config["stream"] != "none":
            _stream(sch, conv, plan, config, tap_rows[-1])
        rewrites.store_tile(sch, shape.layout, pixel, lane)
        return rewrites.scheduled(conv, sch, _schedule_pack(conv))

    def _strips(self, job: Job) -> tuple[int, ...]:
        """Pixel counts that leave registers for a row of weights, or for the inputs under the strip."""
        axis, free = job.geometry.axes[-1], job.target.registers - 2
        counts = range(1, min(round_up(axis.out, axis.spacing), free) + 1)
        fitting = [
            n for n in counts if n + min(n * axis.stride, axis.kernel) <= free and n <= 2 * tiles.MAX_PIXELS
        ]
        if job.geometry.layout.channels_first:
            fitting = [n for n in fitting if n <= max(job.target.lanes, 8)]
        # With whole periods in a strip, it is known in advance which taps meet an input.
        return tuple([n for n in fitting if n % axis.spacing == 0] or [1])


def _arithmetic(job: Job) -> Arithmetic:
    if not job.geometry.quantized:
        return FLOAT
    widest = tiles.arithmetic_for(job)
    return next(a for a in (widest, SHORT_PAIRS, WIDENED) if job.geometry.inputs % a.depth == 0)


def _must_stage(job: Job) -> bool:
    shape = job.geometry
    is_blocked_narrowly = 0 < shape.layout.block < job.target.lanes
    is_signed = _arithmetic(job) == BYTE_QUADS and job.problem.dtype == "int8"
    return (
        shape.layout.channels_first
        or is_blocked_narrowly
        or is_signed
        or shape.kernel[-1] > MAX_UNROLLED_TAPS
    )


def _lanes(job: Job, sweep: int) -> GroupLanes:
    return GroupLanes.of(job.geometry, job.target.lanes, _arithmetic(job).depth, sweep)


def _plan(job: Job, config: Config) -> Plan:
    boxes = Boxes.cut(job.geometry.axes, config["bands"], config["pixels"])
    return Plan(job.geometry, _arithmetic(job), _lanes(job, config["sweep"]), boxes)


def _row_cycles(job: Job, strip: int) -> float:
    """Estimated time for one row of taps over one row of outputs."""
    axis, total = job.geometry.axes[-1], 0.0
    for count, pixels in pieces(axis.out, strip):
        loads = min(pixels * axis.kernel, pixels * axis.stride + axis.span) + axis.kernel
        total += count * (
            max(pixels * axis.kernel / 2, loads / 2, tiles.LATENCY * axis.kernel) + loads / 8 + 2
        )
    return total * (1 + strip / 400)  # of two near equals, the smaller code


def _define(conv: Convolution, plan: Plan, stage: bool) -> None:
    """The stages "weights", "sums" and "result", and "staged" if asked for."""
    shape, lanes, arithmetic = plan.geometry, plan.lanes, plan.arithmetic
    rank, chunks = shape.rank, ceil_div(shape.kernel[-1], plan.tap_chunk)
    extents = (
        arithmetic.passes,
        *shape.kernel[:-1],
        chunks,
        shape.inputs // arithmetic.depth,
        plan.tap_chunk,
    )
    reduction = reduce_axes("k", (*extents, arithmetic.depth))

    def taps_and_channel(index: Sequence[Expr]) -> tuple[list[Expr], Expr]:
        _, *rows, chunk, step, tap, within = index
        return [*rows, chunk * plan.tap_chunk + tap], step * arithmetic.depth + within

    def packed_weight(summand: Expr, sweep: Expr, vector: Expr, *index: Expr) -> Expr:
        *outer, lane, within = index
        taps, channel = taps_and_channel([summand, *outer, within])
        group = lanes.first_group(sweep) + lanes.group_in_sweep(vector, lane)
        return arithmetic.stored_weight(conv.weight(group, lane % shape.outputs, channel, taps), summand)

    layout = (extents[0], lanes.sweeps, lanes.sweep, *extents[1:], lanes.width, arithmetic.depth)
    weights = conv.packed(te.compute(layout, packed_weight, "weights"))
    boxes = plan.boxes
    tasks: Any = (conv.run.batch, *boxes.shape, lanes.sweeps)

    def corner(image: Expr, *task: Expr) -> Corner:
        return Corner(image, lanes.first_group(task[-1]) * shape.inputs, boxes.corner(task[:-1]))

    def padded(image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
        return conv.input(image, channel, position, conv.x.holds(position))

    piece = Piece(tasks, corner, boxes.input_sizes, lanes.sweep_inputs)
    read = stage_pixels(piece, padded) if stage else piece.in_place(padded)

    def sums(*index: Expr) -> Expr:
        task, (*within, vector, lane) = index[: rank + 2], index[rank + 2 :]
        taps, channel = taps_and_channel(reduction)
        position, is_a_term = inputs_under(shape.axes, boxes.outputs(task[1:-1], within), taps)
        channel += lanes.group_in_sweep(vector, lane) * shape.inputs
        x = read(task, channel, relative(position, boxes.corner(task[1:-1])))
        w = weights(reduction[0], task[-1], vector, *reduction[1:-1], lane, reduction[-1])
        return te.sum(arithmetic.product(where([*is_a_term, taps[-1] < shape.kernel[-1]], x), w), reduction)

    def element(*index: Expr) -> Element:
        (image, *box, sweep), (*within, vector, lane) = index[: rank + 2], index[rank + 2 :]
        channel = lanes.first_group(sweep) * shape.outputs + lanes.output(vector, 0) + lane
        position = boxes.outputs(box, within)
        return Element(image, channel, position, [*boxes.exist(position), lane < lanes.used])

    extents = (*tasks, *boxes.sizes, lanes.sweep, lanes.width)
    conv.write(extents[1:], te.compute(extents, sums, "sums"), element)


def _stream(sch: Schedule, conv: Convolution, plan: Plan, config: Config, loop: Loop) -> None:
    """A box's rows are needed all at once if it is staged or swept several times, and else one by one."""
    *planes, axis = plan.geometry.axes[:-1]
    rows = plan.boxes.sizes[-2] if config["stage"] or plan.lanes.sweeps > 1 else 1
    lead = ceil_div(rows * axis.stride + axis.span - 1 - axis.before, axis.spacing)
    rewrites.stream(
        sch, loop, conv.x, lead + sum((p.span - 1 - p.before) // p.spacing * axis.size for p in planes)
    )
    if config["stream"] == "x+y":
        rewrites.stream(sch, loop, conv.y, rows)


def _schedule_pack(conv: Convolution) -> Schedule:
    sch = rewrites.start(conv.pack)
    rewrites.parallelize(sch, *loops_of(sch, "weights")[:3])
    return sch

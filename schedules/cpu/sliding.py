"""Convolution in which a vector's lanes belong to different groups, so nothing is broadcast.

A strip of output pixels stays in registers while the window slides along it. Each input vector is loaded
once for a row of taps and added to every pixel that sees it.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from tvm.s_tir import Schedule

from convsmith.core.elements import ELEMENTS
from convsmith.ops.arithmetic import BYTE_PAIRS, BYTE_QUADS, FLOAT, SHORT_PAIRS, WIDENED, WRAPPING, Arithmetic
from convsmith.ops.convolution import Convolution, Element
from convsmith.ops.geometry import Geometry
from convsmith.ops.stages import Expr, Named, reduction, stage, total, where
from convsmith.ops.staging import Corner, Piece, stage_pixels
from convsmith.schedules.algorithm import Algorithm, Config, Counts, Features, Job, Knobs, Scheduled
from convsmith.schedules.loops import Loop, extent, loops_of, repeat_for_weight_passes, split, unroll
from convsmith.schedules.sizes import ceil_div, divisor_at_most, divisors, pieces, round_up
from convsmith.targets import hints

from . import rewrites, tiles
from .boxes import Boxes, band_counts, inputs_under, relative
from .costs import Costs, image_bytes, is_aliased, waste
from .lanes import GroupLanes
from .work import HALVES, MAX_STAGED_BYTES

MAX_UNROLLED_TAPS, TAP_CHUNK = 32, 16  # a longer row of taps is unrolled a chunk at a time
MAX_REPEATED_TAPS = 9  # a window this small has code for each of its rows, which lets their loads overlap


@dataclass(frozen=True)
class Slide:
    """A task computes a box of outputs for one sweep of neighbouring vectors."""

    geometry: Geometry
    arithmetic: Arithmetic
    lanes: GroupLanes
    boxes: Boxes
    tap_rows: int  # rows of the window that one dot-product instruction takes, in place of channels

    def rows_and_input(self, taps: Sequence[Expr], step: Expr, depth: Expr) -> tuple[Sequence[Expr], Expr]:
        if self.tap_rows > 1:
            return [*taps[:-1], taps[-1] * self.tap_rows + depth], step
        return taps, step * self.arithmetic.depth + depth

    @property
    def tap_chunk(self) -> int:
        taps = self.geometry.kernel[-1]
        return taps if taps <= MAX_UNROLLED_TAPS else TAP_CHUNK

    @property
    def input_bytes(self) -> int:
        return math.prod(self.boxes.input_sizes) * self.lanes.sweep_inputs * self.arithmetic.x_bytes


class SlidingAlgorithm(Algorithm):
    later_knobs: ClassVar[Config] = {"tap_rows": 1}

    @staticmethod
    def refuses_groups(job: Job) -> str | None:
        if job.geometry.outputs > job.target.lanes:
            return f"a group's {job.geometry.outputs} output channels fill more than one vector"
        return None

    def refusal(self, job: Job) -> str | None:
        if refusal := self.refuses_groups(job):
            return refusal
        smallest = {"pixels": self._strips(job)[-1], "bands": 1 << 62, "sweep": 1}
        if _must_stage(job) and (needed := _slide(job, smallest).input_bytes) > MAX_STAGED_BYTES:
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
            "bands": band_counts(shape.axes),
            "sweep": Counts(sweeps[:5] + sweeps[5:][-2:]),
            "stage": (1,) if _must_stage(job) else (0, 1),
            "stream": ("none", "x", "x+y") if shape.layout.channels_last and shape.rank > 1 else ("none",),
        }
        knobs |= {"tap_rows": rows} if len(rows := _tap_rows(job)) > 1 else {}
        return knobs | ({"unroll": Counts((1, 2, 4))} if shape.inputs > 1 else {})

    def default(self, job: Job) -> Config:
        shape = job.geometry
        copies = _must_stage(job) or (shape.element.is_integer and _arithmetic(job) == SHORT_PAIRS)
        # Widening and interleaving take registers too, so integer strips only just hide the latency.
        most = 2 * job.target.latency if shape.element.is_integer else job.target.registers
        strips = [pixels for pixels in self._strips(job) if pixels <= most] or self._strips(job)
        config: Config = {"pixels": min(strips, key=lambda pixels: _row_cycles(job, pixels))}
        config |= {"tap_rows": rows[-1]} if len(rows := _tap_rows(job)) > 1 else {}
        vectors = _lanes(job, 1).vectors
        # Whole pixels stream best, and use all of a cache's sets; but their weights must stay in L1.
        fits = vectors * shape.taps * shape.inputs * job.target.vector_bytes <= job.machine.l1 * 5 // 8
        has_rows = math.prod(shape.out[:-1]) >= 4 * HALVES
        if copies or not (job.streams_from_memory or (fits and has_rows)):
            lines = 4 if copies else 8 if is_aliased(job) else 2
            most = 1 if shape.layout.channels_first else lines * job.target.vectors_per_line
            sweep = divisor_at_most(vectors, most)
        else:
            sweep = vectors
        config |= {
            "sweep": sweep,
            "stage": int(copies),
            "stream": "x+y" if job.streams_from_memory and shape.rank > 1 else "none",
        }
        if (
            sweep == vectors
            and not copies
            and is_aliased(job)
            and (short := [n for n in strips if _stays_in_l1(job, n)])
        ):
            config["pixels"] = min(short, key=lambda pixels: _row_cycles(job, pixels))
        counts = self.knobs(job)["bands"]
        smallest = _slide(job, config | {"bands": counts[-1]}).input_bytes
        for bands in counts:
            slide = _slide(job, config | {"bands": bands})
            tasks = slide.boxes.count * slide.lanes.sweeps
            # Threads that share a large image's pixels would fetch each other's lines; and in a network, the
            # step before has left each thread some rows in its cache.
            if (job.fusion or not copies) and math.prod(shape.out) > shape.groups * shape.outputs:
                tasks = slide.boxes.count
            is_balanced = tasks % HALVES == 0 or tasks >= 8 * HALVES
            if is_balanced and (not copies or slide.input_bytes <= max(job.machine.l2 // 8, 3 * smallest)):
                break
        return config | {"bands": bands} | ({"unroll": 1} if shape.inputs > 1 else {})

    def conflict(self, job: Job, config: Config) -> str | None:
        if config["stage"] and (needed := _slide(job, config).input_bytes) > 4 * MAX_STAGED_BYTES:
            return f"a box reads {needed >> 20} MiB"
        return None

    def features(self, job: Job, config: Config) -> Features:
        shape, slide, (x, y) = job.geometry, _slide(job, config), image_bytes(job)
        (*lead, axis), pixels, boxes = shape.axes, config["pixels"], slide.boxes
        sweeps, rows = (job.problem.batch or 1) * slide.lanes.sweeps, math.prod(shape.out[:-1])
        steps = ceil_div(shape.taps // axis.kernel * shape.inputs, slide.arithmetic.depth)
        window = slide.input_bytes / math.prod(boxes.input_sizes[:-1]) * math.prod(a.span for a in lead)
        read = sweeps * boxes.count * slide.input_bytes
        return Costs(
            cycles=sweeps * slide.lanes.sweep * rows * steps * _row_cycles(job, pixels),
            near_bytes=window,
            task_bytes=slide.input_bytes,
            l2_traffic=y + (sweeps * rows * window if window > job.machine.l1 else read),
            far_traffic=y + max(x, read),
            copies=read * config["stage"],
            accumulators=pixels,
            registers=pixels + min(pixels * axis.stride, axis.kernel),
            steps=steps * axis.kernel,
            tails=waste((axis.out, pixels)),
            tasks=sweeps * rows * boxes.shape[-1],
        ).features(job) | {"pixel_share": 1 / slide.lanes.sweeps}

    def schedule(self, job: Job, config: Config) -> Scheduled:
        slide, shape = _slide(job, config), job.geometry
        slide = replace(slide, boxes=slide.boxes.at_the_call(config["pixels"], HALVES))
        conv = job.convolution(slide.arithmetic)
        _define(conv, slide, config["stage"], config["pixels"])

        sch = rewrites.start(conv.run, conv.y)
        result = loops_of(sch, "result")
        strip, pixel = split(sch, result.column, config["pixels"])
        sch.reorder(strip, result.vector, pixel, result.lane)
        rewrites.parallelize(sch, *result.tasks)
        rewrites.share_finer(sch, *result.rows, strip)
        rewrites.specialize(sch, *result.rows[-1:], strip)

        accumulators = rewrites.compute_at(sch, "accumulators", result.vector, local=True)
        if config["stage"]:
            rewrites.copy_pixels(sch, "staged", result.tasks[-1], shape.layout, job.target.lanes)
        slide_along(sch, "accumulators", accumulators, shape, slide.arithmetic, config.get("unroll", 1))
        if slide.tap_rows > 1:
            sch.annotate(accumulators.depth, hints.INTERLEAVE, 1)
        if config["stream"] != "none":
            _stream(sch, conv, slide, config, accumulators.taps[-1])
        rewrites.store_tile(sch, shape.out_layout, pixel, result.lane)
        return rewrites.scheduled(conv, sch, _schedule_pack(conv))

    def _strips(self, job: Job) -> tuple[int, ...]:
        """Pixel counts that leave registers for a row of weights, or for the inputs under the strip."""
        axis, free = job.geometry.axes[-1], job.target.registers - 2
        counts = range(1, min(round_up(axis.out, axis.spacing), free) + 1)
        fitting = [
            n for n in counts if n + min(n * axis.stride, axis.kernel) <= free and n <= 2 * tiles.MAX_PIXELS
        ]
        if job.geometry.out_layout.channels_first:
            fitting = [n for n in fitting if n <= max(job.target.lanes, 8)]
        # With whole periods in a strip, it is known in advance which taps meet an input.
        return tuple([n for n in fitting if n % axis.spacing == 0] or [1])


def slide_along(
    sch: Schedule, name: str, accumulators: Named, shape: Geometry, arithmetic: Arithmetic, unrolled: int = 1
) -> None:
    """Hold a strip of the stage `name` in registers, and use up each input vector as soon as it is loaded."""
    steps, step = split(sch, accumulators.step, divisor_at_most(extent(sch, accumulators.step), unrolled))
    rolled = (accumulators.vector, accumulators.summand, *accumulators.taps, accumulators.chunk, steps)
    sch.reorder(*rolled, step, accumulators.tap, accumulators.column, accumulators.lane, accumulators.depth)
    unroll(sch, step, accumulators.tap, accumulators.column)
    rewrites.accumulate_in_registers(sch, name, accumulators.summand, accumulators.lane, accumulators.depth)
    sch.annotate(accumulators.tap, hints.WAVEFRONT, [shape.axes[-1].dilation, shape.axes[-1].stride])
    repeat_for_weight_passes(sch, accumulators.summand, arithmetic)
    rewrites.specialize(
        sch, *accumulators.taps, accumulators.chunk, on=hints.ANY
    )  # rows of padding are skipped
    if (
        accumulators.taps
        and math.prod(shape.kernel[-2:]) <= MAX_REPEATED_TAPS
        and shape.inputs <= arithmetic.depth
    ):
        sch.annotate(accumulators.taps[-1], hints.REPEAT, 1)


def _arithmetic(job: Job) -> Arithmetic:
    if not job.geometry.element.is_integer:
        return FLOAT
    if job.problem.out_dtype == "int16" and job.geometry.inputs == 1:
        return WRAPPING
    widest = tiles.arithmetic_for(job)
    return next(a for a in (widest, SHORT_PAIRS, WIDENED) if job.geometry.inputs % a.depth == 0)


def _tap_rows(job: Job) -> tuple[int, ...]:
    """Lists how many rows a dot product may span.

    With one input channel, its terms can only come from several rows.
    """
    shape = job.geometry
    if _arithmetic(job) != WIDENED or shape.inputs > 1 or shape.is_spread or (1, *shape.kernel)[-2] == 1:
        return (1,)
    return (1, *(depth for depth, first in ((2, "int16"), (4, "uint8")) if job.target.dot(first)))


def _must_stage(job: Job) -> bool:
    shape = job.geometry
    is_blocked_narrowly = 0 < shape.layout.block < job.target.lanes
    is_converted = _arithmetic(job) == BYTE_QUADS and job.problem.dtype != "uint8"
    return (
        shape.layout.channels_first
        or is_blocked_narrowly
        or is_converted
        or job.has_load_formula
        or shape.kernel[-1] > MAX_UNROLLED_TAPS
    )


def _lanes(job: Job, sweep: int) -> GroupLanes:
    kind = _arithmetic(job)
    return GroupLanes.of(
        job.geometry, job.target.vector_bytes // ELEMENTS[kind.accumulators].bytes, kind.depth, sweep
    )


def _slide(job: Job, config: Config) -> Slide:
    boxes = Boxes.cut(job.geometry.axes, config["bands"], config["pixels"])
    rows = config.get("tap_rows", 1)
    arithmetic = {2: BYTE_PAIRS, 4: BYTE_QUADS}.get(rows) or _arithmetic(job)
    return Slide(job.geometry, arithmetic, _lanes(job, config["sweep"]), boxes, rows)


def _stays_in_l1(job: Job, strip: int) -> bool:
    """Whether a strip of whole pixels fits L1, and still has accumulators enough."""
    shape, axis = job.geometry, job.geometry.axes[-1]
    pixel = shape.groups * shape.inputs * shape.element.bytes
    pixels = shape.taps // axis.kernel * ((strip - 1) * axis.stride + axis.span) + strip + shape.taps
    return strip >= job.target.latency and pixels * pixel <= job.machine.l1 * 3 // 4


def _row_cycles(job: Job, strip: int) -> float:
    """Estimated time for one row of taps over one row of outputs."""
    axis, total = job.geometry.axes[-1], 0.0
    for count, pixels in pieces(axis.out, strip):
        loads = min(pixels * axis.kernel, pixels * axis.stride + axis.span) + axis.kernel
        total += count * (
            max(pixels * axis.kernel / 2, loads / 2, job.target.latency * axis.kernel) + loads / 8 + 2
        )
    return total * (1 + strip / 400)  # of two near equals, the smaller code


def _define(conv: Convolution, slide: Slide, copies_input: bool, strip: int) -> None:
    """The stages "weights", "accumulators" and "result", and "staged" if asked for."""
    shape, lanes, arithmetic, boxes = slide.geometry, slide.lanes, slide.arithmetic, slide.boxes
    rows = [*shape.kernel[:-2], *(ceil_div(size, slide.tap_rows) for size in shape.kernel[-2:-1])]
    window = {"taps": rows, "chunk": ceil_div(shape.kernel[-1], slide.tap_chunk)}
    window |= {"step": ceil_div(shape.inputs, arithmetic.depth), "tap": slide.tap_chunk}
    k = reduction(summand=arithmetic.passes, **window, depth=arithmetic.depth)

    def packed_weight(summand: Expr, sweep: Expr, vector: Expr, rows: list[Expr], *rest: Expr) -> Expr:
        chunk, step, tap, lane, depth = rest
        group = lanes.first_group(sweep) + lanes.group_in_sweep(vector, lane)
        tap_rows, input = slide.rows_and_input(rows, step, depth)
        taps = [*tap_rows, chunk * slide.tap_chunk + tap]
        return arithmetic.stored_weight(conv.weight(group, lane % shape.outputs, input, taps), summand)

    layout = {"summand": arithmetic.passes, "sweep": lanes.sweeps, "vector": lanes.sweep, **window}
    layout |= {"lane": lanes.width, "depth": arithmetic.depth}
    weights = conv.packed(stage("weights", layout, packed_weight))
    tasks = (conv.run.batch, *boxes.shape, lanes.sweeps)

    def corner(image: Expr, *task: Expr) -> Corner:
        return Corner(image, lanes.first_group(task[-1]) * shape.inputs, boxes.corner(task[:-1]))

    def padded(image: Expr, channel: Expr, position: Sequence[Expr]) -> Expr:
        return conv.input(image, channel, position, conv.x.holds(position))

    piece = Piece(
        tasks, corner, boxes.input_sizes, lanes.sweep_inputs, lambda t, at: boxes.reads(t[1:-1], at, strip)
    )
    read = stage_pixels(piece, padded) if copies_input else piece.in_place(padded)

    def accumulators(task: list[Expr], rows: list[Expr], column: Expr, vector: Expr, lane: Expr) -> Expr:
        (_, *box, sweep), (tap_rows, input) = task, slide.rows_and_input(k.taps, k.step, k.depth)
        taps = [*tap_rows, k.chunk * slide.tap_chunk + k.tap]
        position, is_a_term = inputs_under(shape.axes, boxes.outputs(box, [*rows, column]), taps)
        channel = input + lanes.group_in_sweep(vector, lane) * shape.inputs
        x = read(task, channel, relative(position, boxes.corner(box)))
        w = weights(k.summand, sweep, vector, *k.taps, k.chunk, k.step, k.tap, lane, k.depth)
        return total(arithmetic.product(where([*is_a_term, *map(operator.lt, taps, shape.kernel)], x), w), k)

    def element(task: list[Expr], rows: list[Expr], column: Expr, vector: Expr, lane: Expr) -> Element:
        image, *box, sweep = task
        channel = lanes.first_group(sweep) * shape.outputs + lanes.output(vector, 0) + lane
        position = boxes.outputs(box, [*rows, column])
        return Element(image, channel, position, [*boxes.exist(box, [*rows, column]), lane < lanes.used])

    axes = {"tasks": tasks, "rows": boxes.sizes[:-1], "column": boxes.sizes[-1]}
    axes |= {"vector": lanes.sweep, "lane": lanes.width}
    conv.write(axes, stage("accumulators", axes, accumulators), element)


def _stream(sch: Schedule, conv: Convolution, slide: Slide, config: Config, loop: Loop) -> None:
    """A box's rows are needed all at once if it is staged or swept several times, and else one by one."""
    *planes, axis = slide.geometry.axes[:-1]
    rows = slide.boxes.sizes[-2] if config["stage"] or slide.lanes.sweeps > 1 else 1
    lead = ceil_div(rows * axis.stride + axis.span - 1 - axis.before, axis.spacing)
    rewrites.stream(
        sch, loop, conv.x, lead + sum((p.span - 1 - p.before) // p.spacing * axis.size for p in planes)
    )
    if config["stream"] == "x+y":
        rewrites.stream(sch, loop, conv.y, rows)


def _schedule_pack(conv: Convolution) -> Schedule:
    sch = rewrites.start(conv.pack)
    weights = loops_of(sch, "weights")
    rewrites.parallelize(sch, weights.summand, weights.sweep, weights.vector)
    return sch

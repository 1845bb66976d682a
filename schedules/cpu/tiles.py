"""Register tiles of a matrix product: `pixels` broadcast values times `vectors` of weights."""

import functools
import itertools
import math
from collections.abc import Sequence

from tvm.s_tir import Schedule

from convsmith.core.geometry import Axis
from convsmith.core.hardware import CACHE_LINE
from convsmith.ops.arithmetic import (
    BFLOAT_PAIRS,
    BYTE_QUADS,
    FLOAT,
    SHORT_PAIRS,
    SMALL_PAIRS,
    SYMMETRIC_QUADS,
    Arithmetic,
    nibbles,
)
from convsmith.ops.stages import Named
from convsmith.schedules.algorithm import Config, Job, Knobs
from convsmith.schedules.blocks import Tile
from convsmith.schedules.loops import extent, split, unroll
from convsmith.schedules.sizes import ceil_div, divisor_at_most, pieces, power_of_two_at_least, round_up

from . import rewrites
from .rewrites import Loop

MAX_PIXELS, MAX_VECTORS = 16, 6
MOST_BIAS_ROWS = 32  # a taller image has too little padding to repay a bias for each row
PREFETCH_DISTANCES = (0, 1024, 4096)  # bytes of weights
TAKEN_REGISTERS = 7  # general ones; the rest are left for pixels whose addresses differ by no constant
LINE_CYCLES, FEW_ROWS, SCATTERED_LINE_CYCLES = 6, 3, 11  # to store a line, in a tile of so few pixels or more


def arithmetic_for(job: Job) -> Arithmetic:
    if not job.geometry.element.is_integer:
        return FLOAT
    # Taps that fall between spread-out inputs are skipped, so the bias couldn't make up for the zero point.
    skips_taps = job.geometry.is_spread or job.folds_phases
    takes_quads = job.target.dot(BYTE_QUADS.x) and job.geometry.element.bytes == 1
    return BYTE_QUADS if takes_quads and not skips_taps else SHORT_PAIRS


def dense_arithmetic(job: Job, run: int = 0) -> Arithmetic:
    """Chooses a matrix product's arithmetic.

    `run` is the length of its innermost sum, if that isn't the channels.
    """
    run, problem = run or job.geometry.inputs, job.problem
    # An odd run would multiply the next input by 0, which spreads its NaN.
    if problem.dtype == "bfloat16" and job.target.dot(problem.dtype) and run % 2 == 0:
        return BFLOAT_PAIRS
    packs = job.geometry.weight.bits == 4 and problem.direction == "forward" and not job.widens_weights
    if packs and (dot := job.target.dot("uint8", of_small_pairs=True)):
        # Sixteen products still fit 16 bits, and are then widened together.
        return nibbles(16 if dot.saturates and round_up(run, 16) < 1.25 * round_up(run, 8) else 8)
    dot = job.target.dot("uint8", of_small_pairs=True)
    if dot and dot.saturates and job.has_small_pairs:
        return SMALL_PAIRS
    usual = arithmetic_for(job)
    return SYMMETRIC_QUADS if usual == BYTE_QUADS and job.is_symmetric else usual


def weight_registers(job: Job) -> int:
    """Returns the registers that the weights of one vector of channels take."""
    kind = dense_arithmetic(job)
    return kind.depth // 4 if kind.packs_nibbles else 1


def lanes_for(job: Job) -> int:
    narrowest = 4 if dense_arithmetic(job).depth > 1 else 1  # of the dot-product instructions
    return min(job.target.lanes, max(power_of_two_at_least(job.geometry.outputs), narrowest))


def tile_of(job: Job, config: Config) -> Tile:
    return Tile(config["pixels"], config["vectors"], lanes_for(job))


def adds_apart(job: Job) -> bool:
    """Whether its products are of integers, and their instruction doesn't also add them."""
    return job.geometry.element.is_integer and not any(dot.accumulates for dot in job.target.dots)


def spare_registers(job: Job) -> int:
    """One for the broadcast value, one for the product if no instruction also adds it, and two to unpack."""
    if job.geometry.element.is_integer:
        return 1 + adds_apart(job) + 2 * (weight_registers(job) > 1)
    return 1 if job.target.has_fma else 2


def tile_knobs(job: Job, items: int) -> Knobs:
    vectors = ceil_div(job.geometry.outputs, lanes_for(job))
    return {
        "pixels": tuple(range(1, min(items, MAX_PIXELS) + 1)),
        "vectors": tuple(range(1, min(vectors, MAX_VECTORS) + 1)),
    }


def registers(job: Job, config: Config) -> int:
    return int((config["pixels"] + weight_registers(job)) * config["vectors"]) + spare_registers(job)


def tile_conflict(job: Job, config: Config) -> str | None:
    pixels, vectors, needed = config["pixels"], config["vectors"], registers(job, config)
    if needed > job.target.registers:
        return f"a {pixels}x{vectors} tile needs {needed} registers; the target has {job.target.registers}"
    return None


def step_cycles(job: Job, config: Config, items: int, row: int = 0, far_weights: bool = False) -> float:
    """Estimated time for one step of the reduction over `items` pixels, `row` of them evenly spaced.

    If the config cuts the channels into parts, each counts as much as the largest. Weights come from
    L2, or if `far_weights` from L3 at half the rate.
    """
    total, parts, vectors = 0.0, config.get("parts", 1), ceil_div(job.geometry.outputs, lanes_for(job))
    pixel_bytes = job.geometry.inputs * arithmetic_for(job).x_bytes
    # More pixels than this push each other out of L1, of which one way is left to the weights.
    way = job.machine.l1 // job.machine.l1_ways
    crowd = (job.machine.l1_ways - 1) * way // math.gcd(pixel_bytes, way)
    unpacking = 2.5 * (weight_registers(job) > 1)  # instructions for each vector of weights
    latency = 1 if adds_apart(job) else job.target.latency
    share = min(vectors, ceil_div(vectors, parts * config["vectors"]) * config["vectors"])
    for (rows, pixels), (columns, vectors) in itertools.product(
        pieces(items, config["pixels"]), pieces(share, config["vectors"])
    ):
        loads = pixels + vectors
        if row % config["pixels"]:
            loads += 2 * max(0, pixels + TAKEN_REGISTERS - job.target.general_registers)
        if pixels > crowd and job.problem.direction != "backward_weight":
            loads += 2 * pixels
        fetching_weights = vectors * lanes_for(job) / (4 if far_weights else 8)
        products = (pixels + unpacking) * vectors / 2
        step = max(products, loads / 2, fetching_weights, latency) + loads / 6
        total += (
            rows
            * columns
            * max(step, _store_cycles(job, pixels, vectors) / (job.geometry.inputs * job.geometry.taps))
        )
        if job.geometry.out_layout.channels_first and job.problem.direction != "backward_weight":
            stores = vectors * lanes_for(job)  # one for each channel, however few the pixels
            total += rows * columns * 3 * stores / (job.geometry.inputs * job.geometry.taps)
    return total * parts * (_share_of_rows(job) if row and not row % config["pixels"] else 1)


def can_skip_padding(axis: Axis, arithmetic: Arithmetic) -> bool:
    has_row_bias = axis.out <= MOST_BIAS_ROWS and axis.kernel <= MOST_BIAS_ROWS and not axis.dynamic
    return axis.is_padded and (has_row_bias or not arithmetic.keeps_zero_point)


def _share_of_rows(job: Job) -> float:
    """Returns the share of the taps that is left to tiles which stay within a row, and so skip padding."""
    *_, axis, _ = None, *job.geometry.axes
    if not (axis and can_skip_padding(axis, dense_arithmetic(job))) or axis.spacing > 1:
        return 1
    ends = (max(end, 0) for end in (axis.before, axis.after))
    skipped = sum(end * (end + axis.stride) / (2 * axis.stride * axis.dilation) for end in ends)
    return max(1 - skipped / (axis.out * axis.kernel), 0.5)


def _store_cycles(job: Job, pixels: int, vectors: int) -> float:
    """Estimates the time that a tile's stores take, which the next tile's multiplies can hide.

    Vectors that are narrower than a cache line had best fill a few whole lines at a time.
    """
    shape = job.geometry
    is_in_parts = job.target.vector_bytes < CACHE_LINE < shape.outputs * shape.element.bytes
    if not (is_in_parts and shape.out_layout.channels_last) or job.problem.direction == "backward_weight":
        return 0
    lines = pixels * ceil_div(vectors, job.target.vectors_per_line)
    return (
        lines
        * (LINE_CYCLES if pixels <= FEW_ROWS else SCATTERED_LINE_CYCLES)
        * (not shape.element.is_integer)
    )


@functools.lru_cache(maxsize=1024)
def best_tile(job: Job, items: int, row: int = 0, parts: int = 1, far_weights: bool = False) -> Config:
    knobs = tile_knobs(job, items)
    configs = [{"pixels": p, "vectors": v} for p in knobs["pixels"] for v in knobs["vectors"]]
    ones = dense_arithmetic(job).has_small_pairs  # which widen the pairs' sums
    configs = [c for c in configs if registers(job, c) + ones <= job.target.registers]
    return min(configs, key=lambda c: step_cycles(job, c | {"parts": parts}, items, row, far_weights))


def usual_unroll(job: Job) -> int:
    if job.geometry.element.is_integer and (weight_registers(job) > 1 or job.geometry.inputs < 32):
        return 1  # LLVM would regroup the loads of a short loop, or the unpacking, and then spill
    return 2 if adds_apart(job) else 4  # a product takes a register too, and four steps' would spill one


def streams_weights(job: Job, config: Config) -> bool:
    """An integer kernel's loop is too short to hide the prefetches."""
    shape = job.geometry
    return (
        job.has_cold_weights and config["prefetch"] > 0 and not (shape.element.is_integer or shape.is_spread)
    )


def multiply_tile(
    sch: Schedule, stage: str, accumulators: Named, outer: Sequence[Loop], tile: Tile, unrolled: int
) -> Loop:
    """Keep a tile of `stage` in registers through its whole reduction; returns the hot loop.

    Its loops, `accumulators`, include item, channel, step and depth. `outer` are the other reduction loops.
    """
    vector, lane = split(sch, accumulators.channel, tile.lanes)
    hot, step = split(sch, accumulators.step, divisor_at_most(extent(sch, accumulators.step), unrolled))
    sch.reorder(*outer, hot, step, accumulators.item, vector, lane, accumulators.depth)
    unroll(sch, step, accumulators.item, vector)
    rewrites.accumulate_in_registers(sch, stage, [*outer, hot][0], lane, accumulators.depth)
    return hot

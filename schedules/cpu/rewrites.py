"""The rewrites that CPU schedules are made of."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm.s_tir import Schedule

from convsmith.core.layout import Layout
from convsmith.core.sizes import Dim, is_dynamic
from convsmith.ops.convolution import Convolution
from convsmith.ops.image import Image, zero_spare_lanes
from convsmith.ops.signature import Signature
from convsmith.ops.stages import Named
from convsmith.schedules.algorithm import Scheduled
from convsmith.schedules.loops import Loop, extent, loops_of, split
from convsmith.schedules.sizes import power_of_two_at_least
from convsmith.targets import hints


def start(signature: Signature, result: Image | None = None) -> Schedule:
    """A schedule of what has been defined."""
    spare = zero_spare_lanes(signature, result, signature.batch) if result else None
    sch = Schedule(signature.function())
    if spare:
        zeros = loops_of(sch, spare)
        parallelize(sch, zeros.image, *zeros.positions[:1])
    return sch


def scheduled(conv: Convolution, run: Schedule, pack: Schedule) -> Scheduled:
    return Scheduled({"run": conv.run.finish(run), "pack": conv.pack.finish(pack)}, conv.packed_bytes)


def compute_at(sch: Schedule, stage: str, loop: Loop, *, local: bool = False) -> Named:
    """Compute only what one iteration of `loop` needs. Returns the stage's own loops."""
    block = sch.get_sblock(stage)
    sch.compute_at(block, loop, preserve_unit_loops=True)
    if local:
        sch.set_scope(block, 0, "local")
    return loops_of(sch, stage)


def place(sch: Schedule, stage: str, loop: Loop | None) -> Named:
    """Computes the stage inside the loop, or else as a phase of its own. Returns its loops."""
    return compute_at(sch, stage, loop) if loop else loops_of(sch, stage)


def parallelize(sch: Schedule, *loops: Loop) -> None:
    """Make tasks of the outermost loops. Stock TVM can't nest parallel loops, so it gets only the longest."""
    sch.parallel(max(loops, key=lambda loop: getattr(sch.get(loop).extent, "value", 1)))
    share_finer(sch, *loops)


def share_finer(sch: Schedule, *loops: Loop) -> None:
    """Makes tasks of loops inside the parallel ones. Each thread repeats what is computed beside them."""
    for loop in loops:
        sch.annotate(loop, hints.TASK, 1)


def twin_of(sch: Schedule, loop: Loop, clearing: Any) -> Loop:
    """Returns the copy of a loop that `decompose_reduction` has put around the block `clearing`."""
    name = f"{sch.get(loop).loop_var.name}_init"
    return next(each for each in sch.get_loops(clearing) if sch.get(each).loop_var.name == name)


def specialize(sch: Schedule, *loops: Loop, on: str = hints.LINEAR) -> None:
    """Give borders and tails their own code, so that no condition is left inside these loops."""
    for loop in loops:
        sch.annotate(loop, hints.CASES, on)


def skip_idle_iterations(sch: Schedule, *loops: Loop) -> None:
    for loop in loops:
        sch.annotate(loop, hints.SKIP, 1)


def prefetch(sch: Schedule, loop: Loop, tensor: str, distance: int) -> None:
    if distance:
        sch.annotate(loop, hints.PREFETCH + tensor, distance)


def prefetch_epilogue(sch: Schedule, loop: Loop, result: Image, pixels: int) -> None:
    """Fetches what the epilogue reads so many pixels on. A CPU misses a tile's few lines of each pixel."""
    for each in result.epilogue_inputs:
        if each.strides[1] == 1 and not is_dynamic(pitch := each.strides[-1]):
            prefetch(
                sch, loop, each.tensor.op.name, pixels * pitch * np.dtype(str(each.tensor.dtype)).itemsize
            )


def stream(sch: Schedule, loop: Loop, image: Image, lead: int, images: float = 1) -> None:
    """Prefetch a channels-last image in storage order, `lead` rows ahead of the loops down to `loop`."""
    if is_dynamic(*image.sizes):  # each turn's share of it is not known
        return
    pixel = image.channels * np.dtype(str(image.tensor.dtype)).itemsize
    row = pixel * (image.sizes[-1] if len(image.sizes) > 1 else 1)
    sch.annotate(
        loop,
        hints.STREAM + image.tensor.op.name,
        [int(images * math.prod(image.sizes) * pixel) // 64, lead * row // 64, 0],
    )


def stream_weights(sch: Schedule, hot: Loop, size: int, blocks: int, passes: Sequence[Dim]) -> None:
    """Fetch the next of the weights' `blocks` of `size` bytes, a little in each turn of `hot`.

    Else only a block's first tile would fetch, faster than memory can deliver, and the others not at all.
    """
    fixed = math.prod(count for count in passes if not is_dynamic(count))
    sch.annotate(hot, hints.STREAM + "weights", [blocks * size // 64, size // 64, fixed])


def vectorize_transposed(sch: Schedule, across: Loop, lanes: Loop, how: int | str = 1) -> None:
    """Vectorize `lanes`, although memory is contiguous along `across`: read rows, and transpose them."""
    sch.reorder(across, lanes)
    sch.unroll(across)
    sch.annotate(across, hints.TRANSPOSE, how)
    sch.vectorize(lanes)


def store_tile(sch: Schedule, layout: Layout, pixel: Loop, lane: Loop, *, neighbours: bool = True) -> None:
    """Write registers that hold channels in their lanes. `pixel` and `lane` are the innermost loops."""
    if layout.channels_first and neighbours:
        store_transposed(sch, pixel, lane)
    else:
        sch.unroll(pixel)
        sch.vectorize(lane)


def store_transposed(sch: Schedule, contiguous: Loop, lane: Loop) -> None:
    """Write registers whose lanes lie far apart in memory, while the registers themselves are neighbours."""
    if extent(sch, contiguous) > 1 and extent(sch, lane) > 1:
        vectorize_transposed(sch, across=lane, lanes=contiguous)
    else:
        sch.unroll(contiguous)
        sch.vectorize(lane)


def avoid_set_conflicts(sch: Schedule, stage: str, axis: int) -> None:
    """An odd number of cache lines along `axis` spreads one tile's accesses over all the cache's sets."""
    shape, line = _buffer(sch, stage).shape, 512 // _buffer(sch, stage).dtype.bits
    if axis < -2 or int(shape[-1]) > line:
        sch.storage_align(sch.get_sblock(stage), 0, len(shape) + axis, 2 * line, line)


def _buffer(sch: Schedule, stage: str) -> Any:
    return sch.get(sch.get_sblock(stage)).writes[0].source


def accumulate_in_registers(sch: Schedule, stage: str, outermost: Loop, lane: Loop, depth: Loop) -> None:
    """Clear the accumulators before the reduction loop `outermost`.

    `depth` goes into a dot-product instruction.
    """
    sch.vectorize(lane)
    sch.unroll(depth)
    if extent(sch, depth) > 1:
        sch.annotate(depth, hints.DOT, 1)
    sch.decompose_reduction(sch.get_sblock(stage), outermost)


def copy_in_vectors(sch: Schedule, outer: Sequence[Loop], contiguous: Loop, lanes: int) -> None:
    """Vectorizes a copy along its innermost loop, `contiguous`. Padding is decided in the `outer` loops."""
    vectors, lane = split(sch, contiguous, min(lanes, power_of_two_at_least(extent(sch, contiguous))))
    sch.vectorize(lane)
    specialize(sch, *outer, vectors)


def copy_pixels(sch: Schedule, stage: str, at: Loop, layout: Layout, lanes: int) -> Loop:
    """Fills a stage made by `stage_pixels` in each iteration of `at`. Returns the loop along its rows."""
    copy = compute_at(sch, stage, at)
    if not layout.channels_first or extent(sch, copy.column) == 1:
        words = 32 // _buffer(sch, stage).dtype.bits
        copy_in_vectors(sch, [copy.column], copy.channel, layout.block or lanes * words)
        return copy.column
    row = [*copy.tasks, *copy.rows][-1]
    strip, pixel = split(sch, copy.column, min(lanes, power_of_two_at_least(extent(sch, copy.column))))
    vector, lane = split(sch, copy.channel, min(lanes, power_of_two_at_least(extent(sch, copy.channel))))
    sch.reorder(vector, row, strip, pixel, lane)
    vectorize_transposed(sch, across=pixel, lanes=lane)
    specialize(sch, vector, row, on=hints.LINEAR)
    return strip

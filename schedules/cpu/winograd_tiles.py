"""Winograd tiles and their transforms, as the forward convolution and the weight gradient share them.

Each axis has its own tile size. One of 1 leaves that axis direct. A dilated axis is that many interleaved
dense ones. Over the spread-out input of a strided data gradient, a size counts whole periods of outputs.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import te
from tvm.s_tir import Schedule

from convsmith.core.elements import WORD_LIMITS
from convsmith.core.geometry import Axis
from convsmith.core.sizes import smaller
from convsmith.ops import winograd
from convsmith.ops.geometry import Geometry
from convsmith.ops.stages import Expr, Named, live, only_if, stage
from convsmith.schedules.algorithm import Config, Job, Knobs
from convsmith.schedules.loops import split, unroll
from convsmith.schedules.sizes import ceil_div
from convsmith.targets import hints

from . import rewrites
from .bands import Reach
from .rewrites import Loop

MAX_POINTS = 216
MAX_TAPS = 16
MAX_SIZE = 5
CHEAP_OUTPUTS = 36  # of a plane; a strided data gradient's may be more, and then its transform spills


@dataclass(frozen=True)
class Tiling:
    geometry: Geometry
    sizes: tuple[int, ...]

    @staticmethod
    def of(shape: Geometry, config: Config) -> "Tiling":
        return Tiling(shape, tuple(config[name] for name in size_knobs(shape)))

    @staticmethod
    def every(shape: Geometry) -> list["Tiling"]:
        """The usable ones, those with the fewest points first."""
        tilings = (Tiling(shape, sizes) for sizes in itertools.product(*size_knobs(shape).values()))
        return sorted((tiling for tiling in tilings if not tiling.fault), key=lambda tiling: tiling.count)

    @property
    def config(self) -> Config:
        return dict(zip(size_knobs(self.geometry), self.sizes, strict=True))

    @property
    def fault(self) -> str | None:
        if max(self.sizes) == 1 or self.count > MAX_POINTS:
            return f"a tile must have several outputs and at most {MAX_POINTS} points"
        return "its integers could overflow" if self.geometry.element.is_integer and self._overflows else None

    @property
    def scale(self) -> int:
        """The factor by which integer weights, and so the accumulators, are too large."""
        return math.prod(winograd.GROWTH[size].scale for size in self.sizes)

    @property
    def _overflows(self) -> bool:
        shape, growths = self.geometry, [winograd.GROWTH[size] for size in self.sizes]
        x, w = (each.most - each.least for each in (shape.element, shape.weight))
        largest_sum = shape.inputs * shape.taps * x * w
        if shape.element.name == "int16":
            x, w, largest_sum = WORD_LIMITS.x, WORD_LIMITS.w, (2**31 - 1) // WORD_LIMITS.headroom
        spectra = (
            x * math.prod(each.input for each in growths),
            w * math.prod(each.weight for each in growths),
        )
        return max(spectra) >= 2**15 or largest_sum * (self.scale & -self.scale) >= 2**31

    @property
    def points(self) -> tuple[int, ...]:
        return tuple(map(winograd.point_count, self.geometry.axes, self.sizes))

    @property
    def out(self) -> tuple[int, ...]:
        """Outputs in a tile, along each axis."""
        return tuple(map(operator.mul, self.sizes, self.geometry.spacing))

    @property
    def count(self) -> int:
        """The number of points in a tile."""
        return math.prod(self.points)

    @property
    def transforms(self) -> list[winograd.Transforms]:
        return [
            winograd.transforms(axis, size, self.geometry.element.is_integer)
            for axis, size in zip(self.geometry.axes, self.sizes, strict=True)
        ]

    @property
    def reaches(self) -> list[Reach]:
        return [_reach(axis, size) for axis, size in zip(self.geometry.axes, self.sizes, strict=True)]

    def outputs(self, tile: Sequence[Expr], within: Sequence[Expr]) -> list[Expr]:
        return [
            at if size == 1 else (at // axis.dilation * size + i) * axis.dilation + at % axis.dilation
            for axis, size, at, i in zip(self.geometry.axes, self.out, tile, within, strict=True)
        ]

    @property
    def patch(self) -> tuple[int, ...]:
        """The inputs that a tile reads, along each axis."""
        return tuple(len(each.input.rows[0]) for each in self.transforms)

    def is_ragged(self, axis: int) -> bool:
        """Whether the image's edge may cut a tile short along that axis."""
        own, size = self.geometry.axes[axis], self.out[axis]
        return size > 1 and bool(own.live.out % (size * own.dilation))

    def exist(self, outputs: Sequence[Expr], axes: Sequence[int] | None = None) -> list[Expr]:
        ragged = filter(self.is_ragged, range(len(outputs)) if axes is None else axes)
        return [outputs[axis] < live(self.geometry.axes[axis].live.out) for axis in ragged]

    def window(
        self, output: Sequence[Expr], terms: Sequence[Expr]
    ) -> tuple[list[Expr], list[Expr], list[Expr]]:
        """Returns the tap and the patch's pixel for one term of an output's sum, and when it exists."""
        taps, pixel, exist = [], [], []
        for axis, at, term in zip(self.geometry.axes, output, terms, strict=True):
            first = (axis.before % axis.spacing + axis.spacing - at % axis.spacing) % axis.spacing
            taps.append(first + term * axis.spacing)
            pixel.append((at * axis.stride + first - axis.before % axis.spacing) // axis.spacing + term)
            exist += [taps[-1] < axis.kernel] * bool(axis.kernel % axis.spacing)
        return taps, pixel, exist

    def inputs(self, tile: Sequence[Expr], points: Sequence[Expr]) -> list[Expr]:
        triples = zip(self.geometry.axes, self.outputs(tile, [0] * len(tile)), points, strict=True)
        return [
            first * axis.stride // axis.spacing + point * axis.dilation - axis.before // axis.spacing
            for axis, first, point in triples
        ]

    def transform_cycles(self, vectors: float) -> float:
        """A rough time for transforming that many vectors of channels of one tile, in either direction."""
        spills = max(math.prod(self.out[-2:]) / CHEAP_OUTPUTS, 1)
        return self.count * vectors * (4 + self.geometry.rank) * spills


def size_knobs(shape: Geometry) -> Knobs:
    letters = "dhw"[-shape.rank :]
    return {f"tile_{letter}": _sizes(shape, axis) for letter, axis in zip(letters, shape.axes, strict=True)}


def refusal(job: Job) -> str | None:
    shape = job.geometry
    if not (job.fast_math or shape.element.is_integer):
        return "fast_math is off"
    if shape.is_spread and (shape.element.is_integer or any(_has_idle_phases(a) for a in shape.axes)):
        return "it is a strided data gradient that is dilated, in integers, or has phases without taps"
    if max(shape.kernel) > MAX_TAPS:
        return f"the kernel has more than {MAX_TAPS} taps along an axis"
    if all(sizes == (1,) for sizes in size_knobs(shape).values()):
        return "no axis has " + ("3 taps at stride 1" if shape.element.is_integer else "taps that overlap")
    if not Tiling.every(shape):
        return (
            "the scaled sums could overflow int32" if shape.element.is_integer else "the kernel is too large"
        )
    if shape.inputs < 2:
        return "with one input channel the transforms cost more than they save"
    return None


def define_spectra(
    name: str,
    tasks: Sequence[Expr],
    tiles: int,
    matrices: Sequence[winograd.Matrix],
    channels: int,
    read: Callable[[Sequence[Expr], Expr, Sequence[Expr], Expr], Expr],
    wanted: Callable[[Sequence[Expr], Expr], list[Expr]],
) -> te.Tensor:
    """Transform tiles, from `read(task, item, point, channel)` to `[*task, *point, item, channel]`."""
    given, points = [len(matrix.rows[0]) for matrix in matrices], [len(matrix.rows) for matrix in matrices]
    patch = stage(f"{name}_patch", {"tiles": tasks, "item": tiles, "points": given, "lane": channels}, read)
    done = winograd.transform(patch, matrices, range(len(matrices))[::-1], name)
    axes = {"tasks": tasks, "points": points, "item": tiles, "channel": channels}
    return stage(
        name,
        axes,
        lambda task, point, item, lane: only_if(wanted(task, item), done(*task, item, *point, lane)),
    )


def schedule_spectra(sch: Schedule, name: str, at: Loop | None, lanes: int, is_shared: bool = False) -> Loop:
    """Transforms one vector of channels of a tile at a time, in registers. Returns the loop over tiles."""
    spectra = rewrites.place(sch, name, at)
    (vector, lane), points, last = split(sch, spectra.channel, lanes), spectra.points, len(spectra.points) - 1
    sch.reorder(spectra.item, vector, *points[1:], points[0], lane)
    rewrites.skip_idle_iterations(sch, spectra.item)
    if is_shared or not at:
        rewrites.share_finer(sch, *spectra.tasks, spectra.item, vector)
    if len(points) == 3:  # plane by plane; the transform across the planes ends in the store
        sch.compute_inline(sch.get_sblock(f"{name}0"))
        plane = unroll_stage(sch, f"{name}1", vector, 1, rolls_one=True).points[0]
        del points[1]
    else:
        plane = vector
        unroll_stage(sch, f"{name}0", vector, 0)
    if last:
        unroll_stage(sch, f"{name}{last}", plane, last)
    unroll_stage(sch, f"{name}_patch", plane, last)
    unroll(sch, *points)
    sch.vectorize(lane)
    rewrites.specialize(sch, plane, on=hints.INTERIOR)
    rewrites.avoid_set_conflicts(sch, name, -3)
    return spectra.item


def unroll_stage(sch: Schedule, name: str, at: Loop, axis: int, *, rolls_one: bool = False) -> Named:
    """Place the transform along `axis`, and return its loops. `rolls_one` keeps the outermost a loop."""
    loops = rewrites.compute_at(sch, name, at, local=True)
    ordered = [*loops.points[:axis], *loops.points[axis + 1 :], loops.points[axis]]
    sch.reorder(*ordered, loops.lane)
    unroll(sch, *ordered[rolls_one:])
    sch.vectorize(loops.lane)
    return loops


def _has_idle_phases(axis: Axis) -> bool:
    return axis.spacing > 1 and (axis.dilation > 1 or axis.kernel < axis.spacing)


def _sizes(shape: Geometry, axis: Axis) -> tuple[int, ...]:
    step = max(axis.stride, axis.spacing)
    if axis.kernel <= step or min(step, axis.dilation) > 1:
        return (1,)
    if shape.element.is_integer:  # F(4, 3) scales the sums by more than 8-bit weights leave room for
        return (1, 2, 4)[: 2 + (shape.weight.bits == 4)] if (axis.kernel, step) == (3, 1) else (1,)
    return tuple(range(1, MAX_SIZE + (axis.kernel <= 2 * step)))


def _reach(axis: Axis, size: int) -> Reach:
    single = Reach.of(axis)
    if size == 1:
        return single
    if axis.dilation == 1:
        extent = (size - 1) * axis.stride + single.extent
        items, at_the_call = (ceil_div(count, size) for count in (single.items, single.live))
        return Reach(items, size * axis.stride, single.start, extent, at_the_call)
    step, extent = size * axis.dilation, (size + axis.kernel - 1) * axis.dilation
    items, at_the_call = (
        out // step * axis.dilation + smaller(out % step, axis.dilation) for out in (axis.out, axis.live.out)
    )
    return Reach(items, step, -axis.before, extent, at_the_call, axis.dilation)

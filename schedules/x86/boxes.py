"""Cutting a grid of outputs into boxes, for register tiles that stay within one row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from convsmith.core.geometry import Axis
from convsmith.ops.stages import Expr
from convsmith.schedules.algorithm import Counts
from convsmith.schedules.sizes import ceil_div, ladder, round_up

MAX_WIDTH = 512


@dataclass(frozen=True)
class Boxes:
    axes: tuple[Axis, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def cut(axes: Sequence[Axis], bands: int, strip: int) -> "Boxes":
        """About `bands` boxes down each plane, or along a lone axis; each row is of whole strips."""
        *lead, width = (axis.out for axis in axes)
        spans = ceil_div(width, MAX_WIDTH) if lead else bands
        sizes = [*[1] * len(lead), round_up(ceil_div(width, spans), strip)]
        if lead:
            sizes[-2] = ceil_div(lead[-1], bands)
        return Boxes(tuple(axes), tuple(sizes))

    @property
    def shape(self) -> list[int]:
        """Of a box's index."""
        return [ceil_div(axis.out, size) for axis, size in zip(self.axes, self.sizes, strict=True)]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def input_sizes(self) -> list[int]:
        return [
            ((size - 1) * axis.stride + axis.span - 1) // axis.spacing + 1 + (axis.spacing > 1)
            for axis, size in zip(self.axes, self.sizes, strict=True)
        ]

    def outputs(self, box: Sequence[Expr], within: Sequence[Expr]) -> list[Expr]:
        return [at * size + step for at, size, step in zip(box, self.sizes, within, strict=True)]

    def exist(self, outputs: Sequence[Expr]) -> list[Expr]:
        return [at < axis.out for at, axis in zip(outputs, self.axes, strict=True)]

    def corner(self, box: Sequence[Expr]) -> list[Expr]:
        """The first input that the box reads."""
        return [
            (at * size * axis.stride - axis.before) // axis.spacing
            for axis, size, at in zip(self.axes, self.sizes, box, strict=True)
        ]


def inputs_under(
    axes: Sequence[Axis], outputs: Sequence[Expr], taps: Sequence[Expr]
) -> tuple[list[Expr], list[Expr]]:
    """The position that the taps read, and the conditions that they don't fall between spread-out inputs."""
    points = [
        at * a.stride + tap * a.dilation - a.before for a, at, tap in zip(axes, outputs, taps, strict=True)
    ]
    pairs = list(zip(points, axes, strict=True))
    return [point // a.spacing for point, a in pairs], [
        point % a.spacing < 1 for point, a in pairs if a.spacing > 1
    ]


def relative(position: Sequence[Expr], corner: Sequence[Expr]) -> list[Expr]:
    return [at - start for at, start in zip(position, corner, strict=True)]


def band_counts(axes: Sequence[Axis], threads: int) -> Counts:
    """The values worth trying for `Boxes.cut`, no two of which give the same boxes."""
    rows = axes[-2].out if len(axes) > 1 else ceil_div(axes[0].out, 32)
    counts = {1, rows, *ladder(min(threads, rows), rows)}
    return Counts(sorted({ceil_div(rows, ceil_div(rows, count)) for count in counts}))

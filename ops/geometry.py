"""A problem's sizes, seen as a forward convolution. Backward data is one too, over a spread-out input."""

import math
from dataclasses import dataclass

from convsmith.core.elements import ELEMENTS, ElementType
from convsmith.core.geometry import Axis
from convsmith.core.layout import Layout
from convsmith.core.operands import Fusion
from convsmith.core.problem import Problem
from convsmith.core.sizes import bounds

LONGEST_FLOAT_SUM = 1 << 16
SHORTEST_ROW = 7  # that a kernel for any size is planned for, however small the typical one


@dataclass(frozen=True)
class Geometry:
    axes: tuple[Axis, ...]
    groups: int
    inputs: int  # channels in a group
    outputs: int
    layout: Layout  # of the input
    out_layout: Layout
    element: ElementType  # of the input
    weight: ElementType

    @staticmethod
    def of(problem: Problem, fusion: Fusion | None = None) -> "Geometry":
        axes = forward_axes(problem)
        inputs, outputs = problem.w_shape[1], problem.w_shape[0] // problem.groups
        if problem.direction == "backward_data":
            axes, inputs, outputs = tuple(axis.transposed() for axis in axes), outputs, inputs
        axes = (*(_at_least(axis, 2) for axis in axes[:-1]), _at_least(axes[-1], SHORTEST_ROW))
        layout = Layout.named(problem.layout)
        out_layout = fusion.y.access.layout if fusion else layout
        elements = ELEMENTS[problem.dtype], ELEMENTS[problem.w_dtype]
        return Geometry(axes, problem.groups, inputs, outputs, layout, out_layout, *elements)

    @property
    def rank(self) -> int:
        return len(self.axes)

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(axis.kernel for axis in self.axes)

    @property
    def out(self) -> tuple[int, ...]:
        return tuple(axis.out for axis in self.axes)

    @property
    def spacing(self) -> tuple[int, ...]:
        return tuple(axis.spacing for axis in self.axes)

    @property
    def phases(self) -> tuple[int, ...]:
        """How many kinds of output each axis has, by their distance from an input."""
        return tuple(min(axis.spacing, axis.out) for axis in self.axes)

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def terms(self) -> int:
        """The most products in one sum."""
        return self.inputs * math.prod(axis.terms for axis in self.axes)

    @property
    def has_long_sums(self) -> bool:
        """Whether rounding could carry a plain float32 sum over a window past the error bound."""
        return not self.element.is_integer and self.terms > LONGEST_FLOAT_SUM

    @property
    def is_padded(self) -> bool:
        return any(axis.is_padded for axis in self.axes)

    @property
    def is_dynamic(self) -> bool:
        return any(axis.dynamic for axis in self.axes)

    @property
    def is_spread(self) -> bool:
        return max(self.spacing) > 1


def forward_axes(problem: Problem) -> tuple[Axis, ...]:
    return tuple(_least_padded(axis) if axis.dynamic else _within_reach(axis) for axis in problem._axes)


def _least_padded(axis: Axis) -> Axis:
    """Where the padding follows the size, the schedule sees the least, and x begins that much later."""
    least = bounds(axis.live.lead)[0]
    return axis._replace(before=axis.before + least, dynamic=axis.live._replace(lead=axis.live.lead - least))


def _at_least(axis: Axis, out: int) -> Axis:
    more = max(max(out, axis.spacing) - axis.out, 0) if axis.dynamic else 0
    return axis._replace(size=axis.size + more * axis.stride // axis.spacing, out=axis.out + more)


def _within_reach(axis: Axis) -> Axis:
    """A stride that leads to no second output may be any size, whose multiples would overflow an index."""
    far = axis.size + abs(axis.before) + axis.span
    return axis._replace(stride=min(axis.stride, far)) if axis.out == 1 else axis

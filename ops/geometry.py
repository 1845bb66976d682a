"""A problem's sizes, seen as a forward convolution. Backward data is one too, over a spread-out input."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from convsmith.core.layout import Layout
from convsmith.core.problem import Problem, is_quantized

LONGEST_FLOAT_SUM = 1 << 16


class Axis(NamedTuple):
    """Output `o` reads point `o * stride + tap * dilation - before`. Input `i` is at point `i * spacing`."""

    size: int
    out: int
    kernel: int
    stride: int
    dilation: int
    before: int
    spacing: int = 1

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        """Outputs are computed a whole period at a time, so the last period's spare ones count too."""
        last_point = (self.out - 1 + -self.out % self.spacing) * self.stride + self.span - 1 - self.before
        return self.before > 0 or last_point >= self.size * self.spacing


@dataclass(frozen=True)
class Geometry:
    axes: tuple[Axis, ...]
    groups: int
    inputs: int  # channels in a group
    outputs: int
    layout: Layout
    quantized: bool

    @staticmethod
    def of(problem: Problem) -> "Geometry":
        axes = [Axis(*axis) for axis in problem._axes]
        channels = [problem.w_shape[1], problem.w_shape[0] // problem.groups]
        if problem.direction == "backward_data":
            axes = [
                Axis(a.out, a.size, a.kernel, 1, a.dilation, a.span - 1 - a.before, a.stride) for a in axes
            ]
            channels.reverse()
        inputs, outputs = channels
        layout = Layout.named(problem.layout)
        return Geometry(tuple(axes), problem.groups, inputs, outputs, layout, is_quantized(problem))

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
    def has_long_sums(self) -> bool:
        """Whether rounding could carry a plain float32 sum over a window past the error bound."""
        return not self.quantized and self.inputs * self.taps > LONGEST_FLOAT_SUM

    @property
    def is_padded(self) -> bool:
        return any(axis.is_padded for axis in self.axes)

    @property
    def is_spread(self) -> bool:
        return max(self.spacing) > 1

"""What convolutions and pools share: a window that slides over an image."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from convsmith.core.geometry import Axis
from convsmith.core.sizes import Dim, larger, require, smaller

from .operation import Run


def with_outputs(axis: Axis, before: Dim, after: Dim, *, rounds_up: bool = False) -> Axis:
    """Completes an axis from its padding. With `rounds_up`, a last window may reach past that."""
    room = before + axis.size + after + (axis.stride - 1) * rounds_up - axis.span
    require(room, f"has a window of {axis.span}; the input is too small")
    out = room // axis.stride + 1
    if rounds_up:  # no window starts in the padding
        out = smaller(out, larger(out - 1, (before + axis.size - 1) // axis.stride + 1))
    return axis._replace(out=out, before=before)


def inputs_of(axis: Axis, outputs: Run) -> Run:
    """Returns the inputs that a run of outputs reads, without the padding."""
    axis = axis.unsettled()
    if outputs == Run(0, axis.out) or outputs.step != 1:
        return Run(0, axis.size)
    if (axis.span, axis.stride, axis.before, axis.out) == (1, 1, 0, axis.size):
        return outputs
    first = outputs.start * axis.stride - axis.before
    start = larger(first, 0)
    return Run(start, smaller(first + (outputs.length - 1) * axis.stride + axis.span, axis.size) - start)


def by_tap(
    axes: Sequence[Axis],
) -> Iterator[tuple[Any, Any, Any]]:
    """Yields each tap, with the outputs at which it meets an input, and those inputs, as index grids."""
    for taps in itertools.product(*(range(axis.kernel) for axis in axes)):
        places = [
            np.arange(a.out) * a.stride + tap * a.dilation - a.before
            for a, tap in zip(axes, taps, strict=True)
        ]
        inside = [(at >= 0) & (at < axis.size) for at, axis in zip(places, axes, strict=True)]
        yield taps, np.ix_(*inside), np.ix_(*(at[kept] for at, kept in zip(places, inside, strict=True)))

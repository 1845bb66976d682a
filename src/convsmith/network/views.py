"""Where a tensor lies: a buffer, and strides through it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from convsmith.core.graph import Run
from convsmith.core.operations import Access
from convsmith.core.sizes import Dim, Size, when_large


@dataclass(eq=False)
class Buffer:
    """Part of the arena, unless it is the network's port of that number, constant data or a size."""

    bytes: Dim
    port: int | None = None
    data: np.ndarray | None = None
    size: Size | None = None

    @property
    def is_in_arena(self) -> bool:
        return self.port is None and self.data is None and self.size is None


class View(NamedTuple):
    buffer: Buffer
    dtype: str
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]  # in elements; 0 along an axis of size 1, so that equal views compare equal
    offset: int = 0

    @staticmethod
    def dense(
        shape: Sequence[int], dtype: str, order: Sequence[int] | None = None, port: int | None = None
    ) -> "View":
        """In a new buffer. `order` lists the axes from the slowest to the fastest."""
        order, strides = list(order or range(len(shape))), [0] * len(shape)
        for place, axis in enumerate(order):
            strides[axis] = math.prod(shape[later] for later in order[place + 1 :])
        buffer = Buffer(math.prod(shape) * np.dtype(dtype).itemsize, port)
        return View(buffer, dtype, (), ())._with(shape, strides)

    @staticmethod
    def holding(array: np.ndarray, order: Sequence[int] | None = None) -> "View":
        view = View.dense(array.shape, array.dtype.name, order)
        view.buffer.data = array.transpose(order or range(array.ndim))
        return view

    @property
    def order(self) -> list[int]:
        """Axes that are broadcast, or of size 1, count as the slowest."""
        return sorted(
            range(len(self.shape)), key=lambda axis: -abs(when_large(self.strides[axis])) or -math.inf
        )

    @property
    def is_row_major(self) -> bool:
        return self.strides == View.dense(self.shape, self.dtype).strides

    @property
    def access(self) -> Access:
        return Access("uint8" if self.dtype == "bool" else self.dtype, self.strides)

    @property
    def first_byte(self) -> int:
        """Of the element with the lowest address."""
        return (self.offset - self.access.first(self.shape)) * np.dtype(self.dtype).itemsize

    def transposed(self, order: Sequence[int]) -> "View":
        return self._with([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def expanded(self, shape: Sequence[int]) -> "View":
        return self._replace(shape=tuple(shape))

    def sliced(self, axis: int, kept: Run) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = kept.length, strides[axis] * kept.step
        return self._with(shape, strides)._replace(offset=self.offset + kept.start * self.strides[axis])

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """None if no strides give that shape."""
        runs, strides = merged_axes(self.shape, [self.strides]), []
        sizes, (steps,) = list(runs[0]), (list(each) for each in runs[1])
        if len(sizes) == 1:  # also where two formulas for its length agree only at the call
            return self._with(shape, [step * steps[0] for step in View.dense(shape, self.dtype).strides])
        for size in reversed(shape):
            if size > 1 and sizes[-1] == 1:
                sizes.pop(), steps.pop()
            if sizes[-1] % size:
                return None
            strides.append(steps[-1])
            sizes[-1], steps[-1] = sizes[-1] // size, steps[-1] * size
        return self._with(shape, strides[::-1])

    def _with(self, shape: Sequence[int], strides: Sequence[int]) -> "View":
        steps = tuple(step if size > 1 else 0 for size, step in zip(shape, strides, strict=True))
        return self._replace(shape=tuple(shape), strides=steps)


def merged_axes(
    shape: Sequence[int], strides: Sequence[Sequence[int]], order: Sequence[int] | None = None
) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The fewest axes, but at least one, that walk several tensors as those in `order` do."""
    sizes, columns = list[int](), list[list[int]]()
    for axis in (axis for axis in order or range(len(shape)) if shape[axis] > 1):
        column = [each[axis] for each in strides]
        if columns and columns[-1] == [step * shape[axis] for step in column]:
            sizes[-1], columns[-1] = sizes[-1] * shape[axis], column
        else:
            sizes.append(shape[axis])
            columns.append(column)
    return tuple(sizes or [1]), list(zip(*(columns or [[0] * len(strides)]), strict=True))

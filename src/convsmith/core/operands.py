"""Where the tensors of a network's step lie, and the arithmetic that is fused into their loads and stores."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .formula import COPY, Formula
from .keys import later_field
from .layout import Layout
from .sizes import Dim, typical


class Access(NamedTuple):
    """How a step finds a tensor's elements. Its pointer is to the one with the lowest address."""

    dtype: str
    strides: tuple[Dim, ...]  # in elements; 0 along an axis that is broadcast

    def first(self, shape: Sequence[Dim]) -> Dim:
        """The offset of the element whose indices are all 0."""
        return sum(
            -step * (size - 1) for step, size in zip(self.strides, shape, strict=True) if is_backward(step)
        )

    def span(self, shape: Sequence[Dim]) -> Dim:
        steps = (-step if is_backward(step) else step for step in self.strides)
        return 1 + sum(step * (size - 1) for step, size in zip(steps, shape, strict=True))

    @property
    def layout(self) -> Layout:
        """The nearest layout of an image, whose axes are batch, channel and positions."""
        is_spaced = self.strides[1] not in (0, 1) and not is_backward(self.strides[1])
        is_first = is_spaced and next((step for step in self.strides[:1:-1] if step), 0) == 1
        return Layout("channels_first" if is_first else "channels_last")


def is_backward(stride: Dim) -> bool:
    """Whether a stride is negative.

    It is a constant times sizes that are never 0, so its sign never changes.
    """
    return typical(stride) < 0


class Operand(NamedTuple):
    """A tensor of a step.

    It is input 0 of the formula: the prologue of an input, or the epilogue of a result.
    """

    shape: tuple[Dim, ...]
    access: Access
    formula: Formula = COPY
    others: tuple[Access, ...] = ()  # the formula's further inputs, broadcast to the shape

    @property
    def loaded_type(self) -> str:
        """The type of an input after its prologue."""
        return self.formula.terms[-1].dtype or self.access.dtype


@dataclass(frozen=True)
class Fusion:
    """What a network changes about a convolution."""

    x: Operand
    y: Operand
    has_cold_weights: bool  # whether the network's weights are too many for the last cache
    # Whether its weights are symmetric bytes, few of whose pairs could saturate a sum of 16 bits.
    has_small_pairs: bool = later_field(False)
    is_symmetric: bool = later_field(False)  # whether each weight less its zero point fits a signed byte


def merged_axes(
    shape: Sequence[Dim], strides: Sequence[Sequence[Dim]], order: Sequence[int] | None = None
) -> tuple[tuple[Dim, ...], list[tuple[Dim, ...]]]:
    """Returns the fewest axes, but at least one, that walk several tensors as the axes in `order` do."""
    sizes, columns = list[Dim](), list[list[Dim]]()
    for axis in (axis for axis in order or range(len(shape)) if shape[axis] != 1):
        column = [each[axis] for each in strides]
        if columns and columns[-1] == [step * shape[axis] for step in column]:
            sizes[-1], columns[-1] = sizes[-1] * shape[axis], column
        else:
            sizes.append(shape[axis])
            columns.append(column)
    return tuple(sizes or [1]), list(zip(*(columns or [[0] * len(strides)]), strict=True))


def memory_order(strides: Sequence[Dim]) -> list[int]:
    """Lists the axes from the slowest to the fastest. Those that are broadcast count as the slowest."""
    return sorted(
        range(len(strides)),
        key=lambda axis: (bool(strides[axis]), -abs(typical(strides[axis])), isinstance(strides[axis], int)),
    )

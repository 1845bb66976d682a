"""What a network's steps compute, with all that changes their code. Each reads and writes strided memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .formula import COPY, Formula
from .geometry import Axis
from .layout import Layout
from .problem import Problem
from .sizes import Dim


class Access(NamedTuple):
    """How a step finds a tensor's elements. Its pointer is to the one with the lowest address."""

    dtype: str
    strides: tuple[Dim, ...]  # in elements; 0 along an axis that is broadcast

    def first(self, shape: Sequence[int]) -> int:
        """Where the element with all indices 0 is."""
        return sum(-step * (size - 1) for step, size in zip(self.strides, shape, strict=True) if step < 0)

    def span(self, shape: Sequence[int]) -> int:
        return 1 + sum(abs(step) * (size - 1) for step, size in zip(self.strides, shape, strict=True))

    @property
    def layout(self) -> Layout:
        """Of an image, whose axes are batch, channel and positions."""
        is_first = self.strides[1] > 1 and next((step for step in self.strides[:1:-1] if step), 0) == 1
        return Layout("channels_first" if is_first else "channels_last")


class Fused(NamedTuple):
    """A tensor of a step with the formula that it passes through, as input 0, and that one's other inputs."""

    access: Access
    formula: Formula = COPY
    others: tuple[Access, ...] = ()


@dataclass(frozen=True)
class Fusion:
    """What a network changes about a convolution: where x and y lie, its load, and its finish."""

    x: Fused
    y: Fused
    has_cold_weights: bool  # whether the network's weights are too many for the last cache


@dataclass(frozen=True)
class Conv:
    problem: Problem
    fusion: Fusion


@dataclass(frozen=True)
class Map:
    """Elementwise arithmetic, and every copy. The axes are in the order of the result's memory."""

    shape: tuple[Dim, ...]
    formula: Formula
    inputs: tuple[Access, ...]
    result: Access


@dataclass(frozen=True)
class Resample:
    """Each output is a weighted sum of `taps` elements, which a table picks along one axis of x."""

    shape: tuple[Dim, ...]
    inputs: tuple[Access, ...]  # x, without that axis; the table; and the weights, unless all are 1
    result: Access
    taps: int
    size: int  # of that axis
    step: int


@dataclass(frozen=True)
class Reduce:
    """The axes are in the order of x's memory."""

    kind: str  # "sum" or "max"
    shape: tuple[Dim, ...]
    is_reduced: tuple[bool, ...]
    x: Fused
    y: Fused


@dataclass(frozen=True)
class Pool:
    kind: str  # "sum" or "max"; padding counts for neither
    batch: int
    channels: int
    axes: tuple[Axis, ...]
    x: Fused
    y: Fused


@dataclass(frozen=True)
class Foreign:
    """An operator that TVM defines. Its operands are dense and row-major."""

    function: str  # TIR, as TVM's JSON
    result: int  # which of its outputs
    inputs: int


Operation = Conv | Map | Resample | Reduce | Pool | Foreign

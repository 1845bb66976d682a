"""The largest or smallest elements along an axis, in order."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.sizes import Dim, require, typical

from .elementwise import apply, cast, iota, less, where
from .gather import take_along
from .operation import Arrays, Operation, Region, Run, TensorType
from .structure import Tensor, one
from .views import move_axis

MOST_COMPARISONS = 1 << 26  # for one row; past that, a sort is far quicker
LAST_PLACE = 2**31 - 1


@dataclass(frozen=True)
class Largest(Operation):
    """The `count` largest along the last axis of distinct int64 keys, the largest first."""

    name: ClassVar[str] = "largest"
    layout = "row_major"

    count: Dim

    def result_types(self, keys: TensorType) -> tuple[TensorType]:
        return (TensorType((*keys.shape[:-1], self.count), keys.dtype),)

    def input_regions(self, result: Region, keys: TensorType) -> tuple[Region]:
        return ((*result[:-1], Run(0, keys.shape[-1])),)

    def reference(self, keys: np.ndarray) -> Arrays:
        return (np.sort(keys)[..., ::-1][..., : self.count],)


def top_k(x: Tensor, count: Dim, axis: int, *, takes_largest: bool = True) -> list[Tensor]:
    """Returns the values and their indices.

    Of equal values the first wins, and a NaN counts as the largest.
    """
    if not require(x.shape[axis] - count, "needs a longer axis"):
        raise ArgumentError(f"it takes {count} elements of {x.shape[axis]}")
    if typical(count) * typical(x.shape[axis]) > MOST_COMPARISONS:
        raise UnsupportedError("it sorts too many elements")
    ranks = _ranks(move_axis(x, axis, -1))
    keys = cast(ranks if takes_largest else -1 - ranks, "int64") * 2**32 + (
        LAST_PLACE - iota(x.shape[axis], "int64")
    )
    places = move_axis(LAST_PLACE - apply("and", one(Largest(count), keys), LAST_PLACE), -1, axis)
    return [take_along(x, cast(places, "int32"), axis), places]


def _ranks(x: Tensor) -> Tensor:
    """Returns int32 numbers in the order of x's elements."""
    if x.dtype == "float32":
        bits = apply("bits", apply("abs", x), dtype="int32")
        return where(
            less(x, 0), bits * -1, apply("at_most", bits, int(np.float32(math.inf).view("int32")) + 1)
        )
    if x.dtype not in ("int32", "int16", "int8", "uint16", "uint8"):
        raise UnsupportedError(f"it sorts {x.dtype}")
    return cast(x, "int32")

"""Writing elements at indices that a tensor holds."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from convsmith.core.errors import ArgumentError
from convsmith.core.sizes import NeedsNumberError, agree

from .gather import Faults, covered_by, flat_indices, in_range
from .operation import Arrays, Operation, Region, Run, TensorType, broadcast_region, replaced, whole
from .scalars import ON_ARRAYS
from .structure import Tensor, one
from .views import reshape


@dataclass(frozen=True)
class Scatter(Operation):
    """A copy of x, into which each update goes, in order, at the place along the axis that its index gives.

    The int32 indices are in range, and broadcast to the updates. `how` joins an update with what is there.
    """

    name: ClassVar[str] = "scatter"

    axis: int
    how: str | None = None

    def result_types(self, x: TensorType, *_: TensorType) -> tuple[TensorType]:
        return (x,)

    def input_regions(
        self, result: Region, x: TensorType, indices: TensorType, updates: TensorType
    ) -> tuple[Region, ...]:
        if replaced(x.shape, self.axis, 0) != replaced(updates.shape, self.axis, 0):
            return result, whole(indices.shape), whole(updates.shape)
        region = replaced(result, self.axis, Run(0, updates.shape[self.axis]))
        return result, broadcast_region(region, updates.shape, indices.shape), region

    def reference(self, x: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> Arrays:
        if indices.dtype == object or x.dtype != updates.dtype:
            raise NeedsNumberError
        y, places = x.copy(), replaced(np.indices(updates.shape, sparse=True), self.axis, indices)
        if self.how:
            ON_ARRAYS[self.how].at(y, places, updates)  # type: ignore[attr-defined]
        else:
            y[places] = updates
        return (y,)


def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, axis: int, how: str | None, faults: Faults
) -> Tensor:
    if indices.rank != updates.rank or not all(map(agree, indices.shape, updates.shape)):
        raise ArgumentError(f"its indices have shape {indices.shape}, but its updates {updates.shape}")
    covered_by(x, updates.shape, axis)
    return (
        one(Scatter(axis, how), x, in_range(indices, x.shape[axis], faults), updates) if updates.size else x
    )


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, how: str | None, faults: Faults) -> Tensor:
    depth, count = int(indices.shape[-1]), math.prod(indices.shape[:-1])
    if not count:
        return x
    picked, tail = x.shape[:depth], x.shape[depth:]
    places = reshape(flat_indices(indices, picked, faults), (count, *[1] * len(tail)))
    rows = one(
        Scatter(0, how), reshape(x, (math.prod(picked), *tail)), places, reshape(updates, (count, *tail))
    )
    return reshape(rows, x.shape)

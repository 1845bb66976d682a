"""A function under construction: which memory each of its operands and results lives in."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tvm import te, tirx

Expr = Any  # a TIR expression, or a Python number
Place = tuple[Sequence[Expr], Sequence[Expr]]  # indices, and the conditions under which they exist

OPAQUE = "convsmith_opaque"


class Slot(enum.IntEnum):
    """The pointers that every built function takes."""

    FIRST = 0
    SECOND = 1
    EXTRA = 2
    OUT = 3
    SHARED = 4  # workspace of all threads
    SCRATCH = 5  # workspace of this thread


class Scatter(NamedTuple):
    variables: list[Expr]
    destination: str
    indices: Sequence[Expr]
    conditions: Sequence[Expr]
    adds: bool


class Signature:
    def __init__(self, batch: int | None = None) -> None:
        self.batch = te.var("batch") if batch is None else batch
        self.homes: dict[str, tuple[Slot, int]] = {}  # by tensor: its slot, and its first byte there
        self.scatters: dict[str, Scatter] = {}
        self.small_elements = 0  # inner stages up to this size go on the stack, whatever their scope
        self._tensors: list[te.Tensor] = []

    def operand(self, name: str, shape: Sequence[Expr], dtype: str, slot: Slot, start: int = 0) -> te.Tensor:
        return self.output(te.placeholder(tuple(shape), dtype, name), slot, start)

    def output(self, stage: te.Tensor, slot: Slot, start: int = 0) -> te.Tensor:
        self.homes[stage.op.name] = (slot, start)
        self._tensors.append(stage)
        return stage

    def scatter(
        self, stage: te.Tensor, destination: te.Tensor, place: Callable[..., Place], *, adds: bool = False
    ) -> None:
        """Store `stage[i]` at `destination[place(i)]`, or drop it where that place doesn't exist.

        So a stage can be defined over whole tiles, while its ragged edge never reaches memory.
        With `adds`, it is added to what is there, atomically; only GPUs do that.
        """
        variables = [te.var(f"i{axis}") for axis in range(len(stage.shape))]
        self.scatters[stage.op.name] = Scatter(variables, destination.op.name, *place(*variables), adds)
        self._tensors.append(stage)

    def function(self) -> tirx.PrimFunc:
        return te.create_prim_func(self._tensors)


def opaque(index: Expr) -> Expr:
    """Hide an index from TVM's region analysis, which then computes the whole of that axis."""
    return tirx.call_pure_extern("int32", OPAQUE, index)


def where(conditions: Sequence[Expr], value: Expr, otherwise: Expr = None) -> Expr:
    """`value`, which is not even read unless all conditions hold; else `otherwise`, or 0."""
    if not conditions:
        return value
    value = tirx.convert(value)
    otherwise = tirx.const(0, value.ty.dtype) if otherwise is None else otherwise
    return tirx.if_then_else(tirx.all(*map(tirx.convert, conditions)), value, otherwise)


def unravel(flat: Expr, shape: Sequence[int]) -> list[Expr]:
    """Row-major coordinates. The first is not wrapped, so it shows when `flat` is past the end."""
    coordinates = []
    for size in reversed(shape[1:]):
        coordinates.append(flat % size)
        flat = flat // size
    return [flat, *reversed(coordinates)]


def ravel(coordinates: Sequence[Expr], shape: Sequence[int]) -> Expr:
    flat = 0
    for coordinate, size in zip(coordinates, shape, strict=True):
        flat = flat * size + coordinate
    return flat


def reduce_axes(name: str, extents: Sequence[int]) -> list[Expr]:
    return [te.reduce_axis((0, extent), f"{name}{i}") for i, extent in enumerate(extents)]

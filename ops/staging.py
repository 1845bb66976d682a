"""Padded copies of the piece of input that one task reads, small enough to stay in its core's cache.

A copy also converts the type and the layout, so the sums never see padding, zero points or layouts.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tvm import te

from .signature import Expr, opaque

Source = Callable[[Expr, Expr, Sequence[Expr]], Expr]  # (image, channel, position), padding included
Reader = Callable[[Sequence[Expr], Expr, Sequence[Expr]], Expr]  # (task, channel, position) within the piece


class Corner(NamedTuple):
    """Where a task's piece begins."""

    image: Expr
    channel: Expr
    position: Sequence[Expr]


@dataclass(frozen=True)
class Piece:
    """`tasks` is the shape of the task indices, and `corner` takes them."""

    tasks: Sequence[Expr]
    corner: Callable[..., Corner]
    sizes: Sequence[int]
    channels: int

    def in_place(self, source: Source) -> Reader:
        """Read the piece without copying it."""
        return functools.partial(self._read, source)

    def _read(self, source: Source, task: Sequence[Expr], channel: Expr, at: Sequence[Expr]) -> Expr:
        corner = self.corner(*task)
        position = [start + step for start, step in zip(corner.position, at, strict=True)]
        return source(corner.image, corner.channel + channel, position)


def stage_pixels(piece: Piece, source: Source, name: str = "staged") -> Reader:
    """As `[*position, channel]`."""
    n = len(piece.tasks)
    staged = te.compute(
        (*piece.tasks, *piece.sizes, piece.channels),
        lambda *i: piece._read(source, i[:n], i[-1], i[n:-1]),
        name,
    )
    return lambda task, channel, at: staged(*task, *map(opaque, (*at, channel)))


def stage_rows(piece: Piece, source: Source, spare: int) -> Reader:
    """As `[*rows, column * channels + channel]`, so that few channels still fill the vectors of the copy."""
    n, channels = len(piece.tasks), piece.channels
    staged = te.compute(
        (*piece.tasks, *piece.sizes[:-1], piece.sizes[-1] * channels + spare),
        lambda *i: piece._read(source, i[:n], i[-1] % channels, (*i[n:-1], i[-1] // channels)),
        "staged",
    )
    return lambda task, channel, at: staged(*task, *map(opaque, (*at[:-1], at[-1] * channels + channel)))


def stage_planes(piece: Piece, source: Source) -> Reader:
    """As `[channel, *position]`."""
    n = len(piece.tasks)
    staged = te.compute(
        (*piece.tasks, piece.channels, *piece.sizes),
        lambda *i: piece._read(source, i[:n], i[n], i[n + 1 :]),
        "staged",
    )
    return lambda task, channel, at: staged(*task, *map(opaque, (channel, *at)))

"""Memory layouts of images, as maps from (batch, channel, position) to an array's indices."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .errors import ArgumentError

ALIASES = {f"NC{axes}": "channels_first" for axes in ("W", "HW", "DHW")} | {
    f"N{axes}C": "channels_last" for axes in ("W", "HW", "DHW")
}


@dataclass(frozen=True)
class Layout:
    name: str
    block: int = 0  # channels in the innermost axis of a blocked layout

    @staticmethod
    def named(name: object) -> "Layout":
        name = ALIASES.get(str(name).upper(), name)
        if name in ("channels_first", "channels_last"):
            return Layout(str(name))
        if blocked := re.fullmatch(r"NC(?:D?H)?W(4|8|16)c", str(name)):
            return Layout(f"NCHW{blocked[1]}c", int(blocked[1]))
        raise ArgumentError(
            f"layout is {name!r}; expected channels_first (NCHW), channels_last (NHWC), "
            "NCHW4c, NCHW8c or NCHW16c"
        )

    @property
    def channels_first(self) -> bool:
        return self.name == "channels_first"

    @property
    def channels_last(self) -> bool:
        return self.name == "channels_last"

    def index(self, image: Any, channel: Any, position: Sequence[Any]) -> tuple[Any, ...]:
        """Works on integers and on symbolic expressions alike."""
        if self.block:
            return (image, channel // self.block, *position, channel % self.block)
        return (image, channel, *position) if self.channels_first else (image, *position, channel)

    def shape(self, batch: Any, channels: int, sizes: Sequence[int]) -> tuple[Any, ...]:
        if self.block:
            return (batch, -(-channels // self.block), *sizes, self.block)
        return self.index(batch, channels, sizes)

    def sizes(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The spatial part of a shape."""
        return tuple(shape[1 if self.channels_last else 2 : None if self.channels_first else -1])

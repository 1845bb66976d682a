"""A launch plan: all that a runner needs to know of a GPU function, beside its code."""

from dataclasses import dataclass
from typing import Any

# Ends the role of a plan with small work-groups, for a driver that can't launch the usual ones.
SPARE = "_spare"


@dataclass(frozen=True)
class Argument:
    operand: int  # its place in the function's list; the workspace follows the last
    image_of: str | None = None  # the element type, if it is passed as an image of four-channel pixels
    pixels: int = 0  # of that image


@dataclass(frozen=True)
class Launch:
    symbol: str
    grid: int  # work-groups, along x
    block: tuple[int, ...]  # work-items of a group, along x, y and z
    local_bytes: int
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]  # in order
    shared_bytes: int

    def workspace_bytes(self, threads: int) -> int:
        return self.shared_bytes

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Plan":
        launches = (
            Launch(
                each["symbol"],
                each["grid"],
                tuple(each["block"]),
                each["local_bytes"],
                tuple(Argument(**argument) for argument in each["arguments"]),
            )
            for each in stored["launches"]
        )
        return Plan(tuple(launches), stored["shared_bytes"])

"""How a network for any size works out its shapes and its arena at the call. c/sizing.c runs it."""

from dataclasses import dataclass, field

NUMBER, AXIS, ADD, MULTIPLY, DIVIDE, MINIMUM, REQUIRE = range(7)
TOO_LARGE = "a tensor would have 2^31 elements or more"  # the fault of an overflow


@dataclass(frozen=True)
class Sizing:
    """Instruction `i` gives value `i`; all other numbers here are the places of values.

    NUMBER gives its first argument, and AXIS an axis of an input. REQUIRE faults on a negative value.
    """

    instructions: list[tuple[int, int, int]]
    faults: list[str]
    shapes: list[list[int]]  # of each port, for one run of the steps; as are its `bytes`
    bytes: list[int]
    arena_bytes: int
    formulas: list[list[str]]  # the shapes, for people
    assumptions: list[int] = field(default_factory=list)  # the faults that the model itself may not share

"""What the kernel of a network's step computes, with all that changes its code."""

from dataclasses import dataclass
from typing import Any

from convsmith.core import keys
from convsmith.core.operands import Operand
from convsmith.core.sizes import typical_shape

KEY_VERSION = 2


@dataclass(frozen=True)
class StepProblem:
    """An operation on strided memory. It is to any other step what a `Problem` is to a convolution.

    A call lists the inputs, the prologue's further inputs, the epilogue's, and the results.
    """

    operation: Any
    inputs: tuple[Operand, ...]
    results: tuple[Operand, ...]

    def __str__(self) -> str:
        """The key of its records."""
        shape = "x".join(map(str, typical_shape(self.results[0].shape)))
        return f"{self.operation.name} {shape or 1} as step v{KEY_VERSION} {keys.digest(self)}"

"""Everything that decides which kernel a caller gets."""

from dataclasses import dataclass, replace
from typing import Any

from ..core.elements import QUANTIZED_TYPES
from ..core.errors import ArgumentTypeError, UnsupportedError
from ..core.geometry import integer
from ..core.hardware import Machine
from ..core.keys import digest
from ..core.operands import Fusion
from ..core.problem import Problem, is_quantized
from ..runtime import threads
from ..runtime.gpu.target import Device
from ..runtime.targets import Hardware, find_target, hardware_for
from .records import Record, Records, best, read, records_path


@dataclass(frozen=True)
class Request:
    problem: Any  # a Problem, or the StepProblem of any other step of a network
    machine: Hardware
    algorithm: str | None = None
    workspace_limit: int | None = None
    fast_math: bool = True
    reproducible: bool = True
    records: tuple[Record, ...] = ()  # for this problem and target, the best first
    fusion: Fusion | None = None  # for a convolution in a network

    @property
    def key(self) -> str:
        """The name that its records are filed under."""
        return (
            f"{self.problem} as step v2 {digest([self.fusion, self.sizes])}"
            if self.fusion
            else str(self.problem)
        )

    @property
    def sizes(self) -> str:
        """The formulas of a convolution's dynamic sizes, which its descriptor doesn't tell."""
        return self.problem._live if isinstance(self.problem, Problem) else ""

    def with_records(self, records: tuple[Record, ...]) -> "Request":
        return replace(self, records=records)

    def __post_init__(self) -> None:
        problem, on_cpu = self.problem, self.machine.target.is_cpu
        if not isinstance(problem, Problem):
            return
        if problem._is_dynamic and not on_cpu:
            raise UnsupportedError(f"any_size is for CPU targets, and not for {self.machine.target.name}")
        if is_quantized(problem) and problem.direction == "backward_weight":
            raise UnsupportedError("no target takes an 8-bit weight gradient; expected float32")
        if problem.direction == "backward_data" and problem.out_dtype in QUANTIZED_TYPES:
            raise UnsupportedError(
                "no target requantizes a data gradient; expected an int32, int16 or float32 result"
            )
        if is_quantized(problem) and problem.direction == "backward_data" and not on_cpu:
            raise UnsupportedError("only CPU targets, such as host, take an 8-bit data gradient")


def make_request(
    problem: Problem,
    target: str | Hardware,
    algorithm: str | None = None,
    workspace_limit: int | None = None,
    records: Records = False,
    fast_math: bool = True,
    reproducible: bool = True,
    any_size: bool = False,
    *,
    to_ship: bool = False,
) -> Request:
    """Check a user's arguments, and look up the records.

    A GPU kernel `to_ship` suits this machine's device only if the target names it, or it was tuned on it.
    """
    if not isinstance(problem, Problem):
        raise ArgumentTypeError(f"problem is {problem!r}; expected a convsmith.Problem")
    if not isinstance(algorithm, str | None):
        raise ArgumentTypeError(f"algorithm is {algorithm!r}; expected a name")
    if workspace_limit is not None:
        workspace_limit = integer("workspace_limit", workspace_limit, 0)
    machine = target if isinstance(target, Hardware) else hardware_for(find_target(target), threads.count)
    if isinstance(machine, Machine):
        machine = replace(machine, target=machine.target.for_operands(problem.dtype))
    if to_ship and isinstance(machine, Device) and not machine.target.device:
        own = read(records_path(records), problem, machine.target.name)
        if not any(record.final and record.is_from(machine) for record in own):
            machine = Device.typical(machine.target)
    found = best(records_path(records), problem, machine, algorithm)
    problem = problem._made_dynamic() if any_size else problem
    return Request(problem, machine, algorithm, workspace_limit, bool(fast_math), bool(reproducible), found)

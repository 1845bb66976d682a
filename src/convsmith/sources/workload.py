"""The problems found in some sources, with duplicates merged."""

from dataclasses import dataclass, field

from convsmith.core.errors import ArgumentError
from convsmith.core.problem import DIRECTIONS, Problem, is_quantized

MAX_PROBLEMS = 250_000


@dataclass
class Workload:
    counts: dict[Problem, int] = field(default_factory=dict)  # each keeps the first name it was given
    skipped: list[str] = field(default_factory=list)  # where, and why we can't run it
    lost: int = 0  # convolutions that were skipped
    _names: dict[tuple[Problem, str], Problem] = field(default_factory=dict)
    _noted: set[tuple[str, str]] = field(default_factory=set)

    @property
    def aliases(self) -> list[Problem]:
        """Duplicates, under their own names."""
        return list(self._names.values())

    def add(self, problem: Problem, count: int) -> None:
        if problem.name and problem in self.counts:
            self._names[problem, problem.name] = problem
        self.counts[problem] = self.counts.get(problem, 0) + count
        if max(len(self.counts), len(self._names)) > MAX_PROBLEMS:
            raise ArgumentError(f"the sources hold more than {MAX_PROBLEMS} problems")

    def skip(self, reason: str) -> None:
        self.skipped.append(reason)
        self.lost += 1

    def note(self, source: str, place: object, reason: str) -> None:
        """A log repeats itself, so each reason is given for its first line only."""
        if (source, reason) not in self._noted:
            self._noted.add((source, reason))
            self.skipped.append(f"{source}:{place}: {reason}")

    def add_gradients(self) -> None:
        """A data gradient that stands for a transposed convolution has the forward one as its gradient."""
        for problem, count in [*self.counts.items(), *((alias, 0) for alias in self.aliases)]:
            if is_quantized(problem):
                self.skipped.append(f"the gradients of {problem.name or problem}: it is quantized")
            elif problem.direction != "backward_weight":
                for direction in (each for each in DIRECTIONS if each != problem.direction):
                    name = problem.name and f"{problem.name}:{direction}"
                    self.add(problem._with(direction=direction)._named(name), count)

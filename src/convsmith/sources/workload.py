"""The problems found in some sources, with duplicates merged."""

from dataclasses import dataclass, field

from convsmith.core.errors import ArgumentError
from convsmith.core.problem import Problem

MAX_PROBLEMS = 100_000


@dataclass
class Workload:
    counts: dict[Problem, int] = field(default_factory=dict)  # each keeps the first name it was given
    aliases: list[Problem] = field(default_factory=list)  # duplicates, under their own names
    skipped: list[str] = field(default_factory=list)  # where, and why we can't run it

    def add(self, problem: Problem, count: int) -> None:
        if problem in self.counts:
            self.aliases.append(problem)
        self.counts[problem] = self.counts.get(problem, 0) + count
        if len(self.counts) + len(self.aliases) > MAX_PROBLEMS:
            raise ArgumentError(f"the sources hold more than {MAX_PROBLEMS} problems")

"""One point of the search space."""

from typing import Any, NamedTuple

from ..runtime.built import Built


class Candidate(NamedTuple):
    algorithm: str
    version: int
    knobs: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(algorithm: str, version: int, config: dict[str, Any]) -> "Candidate":
        return Candidate(algorithm, version, tuple(sorted(config.items())))

    @property
    def config(self) -> dict[str, Any]:
        return dict(self.knobs)


class Binary(NamedTuple):
    built: Built
    fingerprint: str  # equal for equal code

"""A tuning kit's table of contents, and its candidates in place of a search and builders."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..compiler.request import Request
from ..compiler.worker import Worker
from ..core.errors import ArgumentError, Error
from ..core.problem import Problem
from ..runtime import shim
from ..runtime.artefact import Artefact
from ..runtime.built import Built
from ..runtime.targets import AnyTarget
from .candidate import Binary, Candidate
from .runners import Runners

FORMAT, KIND, CONTENTS, SHIM = 1, "convsmith-kit", "kit.json", "runtime.so"


@dataclass(frozen=True)
class Entrants:
    problem: Problem
    count: int  # how often the problem occurs
    binaries: dict[Candidate, Binary]  # the default, then the most promising

    @property
    def target(self) -> AnyTarget:
        return next(iter(self.binaries.values())).built.artefact.target


@dataclass(frozen=True)
class Kit:
    folder: Path
    fast_math: bool
    entrants: list[Entrants]

    def write(self, files: Mapping[str, str]) -> None:
        problems = [
            {
                "problem": str(each.problem),
                "name": each.problem.name,
                "count": each.count,
                "candidates": [
                    {"version": candidate.version, "folder": built.folder.name, **built.artefact.to_json()}
                    for candidate, (built, _) in each.binaries.items()
                ],
            }
            for each in self.entrants
        ]
        about = {"kind": KIND, "format": FORMAT, "fast_math": self.fast_math, "files": files}
        (self.folder / CONTENTS).write_text(json.dumps(about | {"problems": problems}))

    @staticmethod
    def read(folder: Path) -> "Kit":
        try:
            stored = json.loads((folder / CONTENTS).read_bytes())
            damaged = [
                name for name, own in stored["files"].items() if shim.file_digest(folder / name) != own
            ]
        except (OSError, ValueError) as error:
            raise ArgumentError(f"the kit in {folder} is incomplete ({error}); copy it again") from error
        if damaged:
            raise ArgumentError(f"{folder / damaged[0]} is damaged; copy the kit again")
        return Kit(folder, stored["fast_math"], [_entrants(folder, each) for each in stored["problems"]])

    @property
    def target(self) -> AnyTarget:
        return self.entrants[0].target


def _entrants(folder: Path, stored: dict[str, Any]) -> Entrants:
    binaries = {
        Candidate.of(each["algorithm"], each["version"], each["config"]): Binary(
            Built(Artefact.from_json(each), folder / "candidates" / each["folder"]), each["folder"]
        )
        for each in stored["candidates"]
    }
    return Entrants(Problem.parse(stored["problem"])._named(stored["name"]), stored["count"], binaries)


class KitWorkers(Runners):
    batch = 4

    def __init__(self, kit: Kit) -> None:
        super().__init__()
        self._runners.append(Worker({shim.PREBUILT: str(kit.folder / SHIM)}))
        self._binaries = {each.problem: each.binaries for each in kit.entrants}

    def search(self, function: str, *args: Any) -> Any:
        answers: dict[str, Any] = {
            "openings": self._openings,
            "propose": self._propose,
            "recall": lambda *_: None,
        }
        return answers[function.partition(":")[2]](*args)

    def build(self, request: Request, candidates: Sequence[Candidate]) -> dict[Candidate, Binary | Error]:
        """Each is for the request's device, whichever the kit was made for."""
        found: dict[Candidate, Binary | Error] = {}
        for candidate in candidates:
            if binary := self._binaries[request.problem].get(candidate):
                artefact = replace(binary.built.artefact, target=request.machine.target)
                found[candidate] = binary._replace(built=Built(artefact, binary.built.folder))
        return found

    def _openings(
        self, request: Request, _: Request
    ) -> tuple[list[Candidate], Candidate, set[tuple[str, int]]]:
        held = list(self._binaries[request.problem])
        return held[:1], held[0], {each[:2] for each in held}

    def _propose(self, request: Request, measured: Mapping[Candidate, object], count: int) -> list[Candidate]:
        return [each for each in self._binaries[request.problem] if each not in measured][:count]

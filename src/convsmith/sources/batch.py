"""benchdnn's batch files: descriptors, and flags that hold until they are changed or reset."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from convsmith.core import descriptor
from convsmith.core.errors import ArgumentError, Error, UnsupportedError
from convsmith.core.problem import Problem

from .text import logical_lines, read_lines
from .workload import Workload

MAX_NESTING = 32
# These tell benchdnn how to run or which of its own layouts and algorithms to use; the work is the same.
IRRELEVANT = re.compile(
    r"--(conv|mode.*|engine|[swd]tag|alg|bia-dt|(skip-|global-)?impl|verbose|perf-template|max-ms-per-prb"
    r"|fix-times-per-prb|allow-enum-tags-only|fast-ref.*|canonical|cold-cache|ctx-.*|attr-scratchpad)(=.*)?"
)
_BEFORE_COMMENT = re.compile(r'(?:"[^"]*"|[^#])*')
_REPEATS = re.compile(r"(.*)\*([0-9]{1,9})")


class BatchReader:
    def __init__(self, workload: Workload, flags: dict[str, str]) -> None:
        self.workload, self.initial = workload, flags
        self.flags, self.attributes = dict(flags), dict[str, str]()
        self.open_files: list[Path] = []

    def file(self, path: Path) -> None:
        if path.resolve() in self.open_files or len(self.open_files) > MAX_NESTING:
            raise ArgumentError(f"{path} includes itself, or batch files nest more than {MAX_NESTING} deep")
        try:
            with path.open("rb") as file:
                lines = read_lines(file, str(path))
        except OSError as error:
            raise ArgumentError(
                f"can't read {path}: {error.strerror}; expected a file or a descriptor"
            ) from error
        self.open_files.append(path.resolve())
        self.lines(lines, str(path), path.parent)
        self.open_files.pop()

    def lines(self, lines: Sequence[str], name: str, folder: Path) -> None:
        for number, line in logical_lines(without_comments(lines)):
            try:
                for word in descriptor.words(line):
                    self.word(word, f"{name}:{number}: ", folder)
            except Error as error:
                raise ArgumentError(f"{name}:{number}: {error}") from error

    def word(self, word: str, place: str, folder: Path) -> None:
        key, _, value = word.partition("=")
        if word == "--reset":
            self.flags, self.attributes = dict(self.initial), {}
        elif key == "--batch":
            self.file(folder / value.strip('"'))
        elif IRRELEVANT.fullmatch(word):
            pass
        elif key.startswith("--attr-"):
            self.attributes[key] = value and word
        elif word.startswith("--"):
            self.flags.update([descriptor.read_flag(word)])
        else:
            for values in itertools.product(*(listed.split(",") for listed in self.flags.values())):
                self.problem(word, dict(zip(self.flags, values, strict=True)), place)

    def problem(self, shape: str, flags: dict[str, str], place: str) -> None:
        try:
            if attribute := next(filter(None, self.attributes.values()), None):
                raise UnsupportedError(f"{attribute} is not read; use --activation and --residual")
            problem = Problem(**descriptor.arguments(shape, flags))
        except UnsupportedError as error:
            self.workload.skip(f"{place}{shape}: {error}")
            return
        repeats = _REPEATS.fullmatch(problem.name or "")
        self.workload.add(
            *((problem._named(repeats[1] or None), int(repeats[2])) if repeats else (problem, 1))
        )


def without_comments(lines: Sequence[str]) -> list[str]:
    return [next(_BEFORE_COMMENT.finditer(line))[0] for line in lines]

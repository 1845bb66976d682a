"""The convolutions in a log, among whatever else a job printed."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from convsmith.core.errors import ArgumentError, Error, UnsupportedError
from convsmith.core.problem import Problem

from . import text
from .workload import Workload


class Entry(NamedTuple):
    """One message of a library."""

    before: str  # what precedes it on its line
    text: str
    is_ended: bool  # by a line ending, and not by the end of the file or a NUL
    note: Callable[[str], None]


class Dialect(NamedTuple):
    mark: re.Pattern[str]  # begins an entry
    problems: Callable[[Entry, dict[str, str]], Iterator[Problem]]


def read(
    lines: Sequence[str], name: str, dialects: Sequence[Dialect], workload: Workload, flags: dict[str, str]
) -> None:
    for number, line, is_ended in text.logical_lines(lines):
        note, pieces = functools.partial(workload.note, name, number), re.split("\0+", line)
        if len(pieces) > 1:
            note("NUL bytes, where some of the log may be missing")
        for dialect in dialects:
            for entry in _entries(pieces, dialect.mark, is_ended, note):
                try:
                    for problem in dialect.problems(entry, flags):
                        workload.add(problem, 1)
                except UnsupportedError as error:
                    note(str(error))
                    workload.lost += 1
                except Error as error:
                    raise ArgumentError(f"{name}:{number}: {error}") from error


def _entries(
    pieces: Sequence[str], mark: re.Pattern[str], is_ended: bool, note: Callable[[str], None]
) -> Iterator[Entry]:
    """A job that was killed and started again goes on in the middle of a line."""
    for count, piece in enumerate(pieces, 1):
        cuts = [0, *(found.start() for found in mark.finditer(piece)), len(piece)]
        for before, start, end in zip(cuts, cuts[1:], cuts[2:], strict=False):
            yield Entry(piece[before:start], piece[start:end], is_ended and count == len(pieces), note)

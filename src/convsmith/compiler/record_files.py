"""Merging and pruning files of records. A file is replaced whole, under the lock that writers take."""

import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from convsmith.core.errors import ArgumentError
from convsmith.core.storage import draft_beside

from .records import Contents, Record, as_line, leaders, locked, parse, read_file


def by_search(records: Iterable[Record]) -> dict[tuple[str, str, str, int], list[Record]]:
    groups: dict[tuple[str, str, str, int], list[Record]] = {}
    for record in records:
        groups.setdefault((record.problem, record.target, record.cpu, record.threads), []).append(record)
    return groups


def merge(sources: Sequence[Path], into: Path) -> tuple[int, int]:
    """Where files disagree on a winner, the faster one stays. Returns the lines before and after."""
    others = [read_file(source) for source in sources]

    def merged(own: Contents) -> list[str]:
        groups = [group for each in (own, *others) for group in by_search(each.records).values()]
        groups.sort(key=lambda group: -next((r.seconds or 0 for r in leaders(group) if r.final), math.inf))
        lines = [line for each in (own, *others) for line in each.newer]
        lines += [as_line(record) for group in groups for record in group]
        return list(dict.fromkeys(reversed(lines)))[::-1]

    return _rewrite(into, merged)


def prune(path: Path) -> tuple[int, int]:
    """Keeps the leaders, so every choice stays as it was."""
    read_file(path)  # a missing file is an error, not a new one

    def pruned(own: Contents) -> list[str]:
        kept = {id(record) for group in by_search(own.records).values() for record in leaders(group)}
        return own.newer + [as_line(record) for record in own.records if id(record) in kept]

    return _rewrite(path, pruned)


def _rewrite(path: Path, change: Callable[[Contents], list[str]]) -> tuple[int, int]:
    path = path.resolve()
    with locked(path) as file, draft_beside(path) as draft:
        file.seek(0)
        data = file.read()
        contents = parse(data, path)
        if data.strip() and not (contents.records or contents.newer):
            raise ArgumentError(f"{path} holds no tuning records, so it was left alone")
        with (draft / path.name).open("w", encoding="utf-8") as new:
            new.writelines(lines := change(contents))
            new.flush()
            os.fsync(new.fileno())
        shutil.copymode(path, draft / path.name)
        (draft / path.name).replace(path)
    return len(data.splitlines()), len(lines)

"""Statements under conditions that only the running kernel can test."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import tirx

from convsmith.core.index import Index


class Guarded(NamedTuple):
    conditions: dict[Index, Any]  # each test, and its TIR
    statements: list[Any]


def sequence(statements: Sequence[Any]) -> Any:
    """Neighbours share a branch, and a stricter test goes inside a looser one.

    So a tile that the end of a row cuts short is left early, and its loads still serve all that follow them.
    """
    flat = _nested(statements, ())
    if len(flat) > 1:
        return tirx.SeqStmt(flat)
    return flat[0] if flat else tirx.Evaluate(0)


def _nested(items: Sequence[Any], known: tuple[Index, ...]) -> list[Any]:
    done, place = list[Any](), 0
    while place < len(items):
        item = items[place]
        runs = {
            test: list(itertools.takewhile(lambda each: _implies(_tests(each), test), items[place:]))  # noqa: B023
            for test in _tests(item)
            if not _implies(known, test)
        }
        if not runs:
            done += item.statements if isinstance(item, Guarded) else [item]
            place += 1
            continue
        test = max(runs, key=lambda test: len(runs[test]))
        done.append(
            tirx.IfThenElse(item.conditions[test], sequence(_nested(runs[test], (*known, test))), None)
        )
        place += len(runs[test])
    return done


def _tests(item: Any) -> tuple[Index, ...]:
    return tuple(item.conditions) if isinstance(item, Guarded) else ()


def _implies(tests: tuple[Index, ...], test: Index) -> bool:
    return any(each.constant <= test.constant and each.terms == test.terms for each in tests)

"""A benchmark's result is Markdown on stdout, and what it finds on the way goes to stderr."""

import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = (f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))
    print(*lines, "", sep="\n", flush=True)


def print_summary(title: str, ratios: Mapping[str, Sequence[float]]) -> None:
    measures = {"geometric mean": statistics.geometric_mean, "median": statistics.median, "worst": min}
    rows = ([name, *(times(each(found)) for each in measures.values())] for name, found in ratios.items())
    print_table([title, *measures], rows)


def times(ratio: float) -> str:
    return f"{ratio:.2f}x"


def note(*found: object) -> None:
    print(*found, file=sys.stderr, flush=True)

"""Text for people to read."""

import itertools
import math
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

GAP, NARROWEST = "  ", 8


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file can't drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def knobs(config: dict[str, Any]) -> str:
    """A trace is too long to show."""
    if trace := config.get("trace"):
        return f"a trace of {len(trace)} characters"
    return " ".join(f"{name}={value}" for name, value in sorted(config.items()))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A column whose title starts with ">" is aligned to the right. The others wrap, to fit a terminal."""
    lines = [
        [title.lstrip(">") for title in header],
        *([printable(str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(1, *map(len, column)) for column in zip(*lines, strict=True)]
    room = (shutil.get_terminal_size((0, 0)).columns or math.inf) - len(GAP) * (len(header) - 1)
    wrapping = [i for i, title in enumerate(header) if title[:1] != ">"]
    while sum(widths) > room and (wrapping := [i for i in wrapping if widths[i] > NARROWEST]):
        widths[max(wrapping, key=widths.__getitem__)] -= 1
    aligns = [str.rjust if title[:1] == ">" else str.ljust for title in header]
    wrapped = ([_wrapped(cell, width) for cell, width in zip(line, widths, strict=True)] for line in lines)
    return "\n".join(
        GAP.join(align(cell, width) for align, cell, width in zip(aligns, part, widths, strict=True)).rstrip()
        for line in wrapped
        for part in itertools.zip_longest(*line, fillvalue="")
    )


def _wrapped(cell: str, width: int) -> list[str]:
    return [cell] if len(cell) <= width else textwrap.wrap(cell, width, break_on_hyphens=False)

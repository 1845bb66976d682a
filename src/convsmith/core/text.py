"""Text for people to read."""

from collections.abc import Iterable, Sequence
from typing import Any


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
    """A column whose title starts with ">" is aligned to the right."""
    lines = [
        [title.lstrip(">") for title in header],
        *([printable(str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [str.rjust if title[:1] == ">" else str.ljust for title in header]
    cells = (zip(aligns, line, widths, strict=True) for line in lines)
    return "\n".join("  ".join(align(cell, width) for align, cell, width in line).rstrip() for line in cells)

"""Text for people to read."""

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

"""Text files, as editors and shells on any system write them."""

import json
import re
from collections.abc import Iterator, Sequence

from convsmith.core.errors import ArgumentError

MAX_BYTES = 256 << 20
_HOLE = re.compile(rb"\A\0{4,}")  # a log that was rotated under its writer starts with one
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_TYPOGRAPHY = str.maketrans({"\u201c": '"', "\u201d": '"', "\ufeff": None, "\u200b": None, "\x1a": None})


def as_lines(data: bytes, name: str) -> list[str]:
    """The last is what follows the last line ending."""
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"{name} is larger than {MAX_BYTES >> 20} MiB")
    data = _HOLE.sub(b"", data)
    text = data.decode(json.detect_encoding(data), "replace")
    return _COLOUR.sub("", text).translate(_TYPOGRAPHY).replace("\r\n", "\n").replace("\r", "\n").split("\n")


def logical_lines(lines: Sequence[str]) -> Iterator[tuple[int, str, bool]]:
    """Joined where they end in a backslash; with each one's first number, and whether it ended."""
    held, first = "", 0
    for number, line in enumerate(lines, 1):
        text = line.strip()
        first = first if held else number
        held += text.removesuffix("\\")
        if not text.endswith("\\") or number == len(lines):
            yield first, held, number < len(lines)
            held = ""

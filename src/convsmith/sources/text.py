"""Text files, as editors and shells on any system write them."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from convsmith.core.errors import ArgumentError

MAX_BYTES = 256 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_TYPOGRAPHY = str.maketrans({"\u201c": '"', "\u201d": '"', "\ufeff": None, "\u200b": None, "\x1a": None})


def read_lines(file: BinaryIO, name: str) -> list[str]:
    return as_lines(file.read(MAX_BYTES + 1), name)


def as_lines(data: bytes, name: str) -> list[str]:
    if len(data) > MAX_BYTES:
        raise ArgumentError(f"{name} is larger than {MAX_BYTES >> 20} MiB")
    text = _decode(data)
    if "\0" in text:
        raise ArgumentError(
            f"{name} is not a text file; expected benchdnn descriptors, a log or an ONNX model"
        )
    return _COLOUR.sub("", text).translate(_TYPOGRAPHY).replace("\r\n", "\n").replace("\r", "\n").split("\n")


def logical_lines(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Joined where they end in a backslash. Each has the number of its first line."""
    held, first = "", 0
    for number, line in enumerate([*lines, ""], 1):
        text = line.strip()
        first = first if held else number
        held += text.removesuffix("\\")
        if not text.endswith("\\"):
            yield first, held
            held = ""


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    if data[:4].count(0) == 2:  # UTF-16 with no mark
        return data.decode("utf-16-le" if data[0] else "utf-16-be", "replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")

"""Recognises each source by its content."""

import importlib.util
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from convsmith.core import descriptor
from convsmith.core.errors import ArgumentError, SetupError

from . import logs, miopen, onednn_verbose, text
from .batch import BatchReader, without_comments
from .workload import Workload

_LOGS = [logs.Dialect(each.MARK, each.problems) for each in (onednn_verbose, miopen)]
_MODEL = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")  # ir_version, then another field

Shapes = Mapping[str, Sequence[int]]  # of a model's inputs; the name of a lone input may be ""


def read_sources(
    sources: Iterable[str], flags: dict[str, str], shapes: Shapes | None = None, training: bool = False
) -> Workload:
    """Each source is a file, `-`, a descriptor or a log's line, and starts from `flags`."""
    workload = Workload()
    for source in sources:
        if source == "-":
            _read_file(sys.stdin.buffer, "<stdin>", workload, flags, shapes or {})
        elif _exists(source) or not (re.search(r"^[^/.]*[io]c_*-?[0-9]", source) or _is_log([source])):
            try:
                with open(source, "rb") as file:
                    _read_file(file, source, workload, flags, shapes or {})
            except OSError as error:
                raise ArgumentError(
                    f"can't read {source}: {error.strerror}; expected a file or a descriptor"
                ) from error
        elif _is_log([source]):
            logs.read([*source.splitlines(), ""], "<argument>", _LOGS, workload, flags)
        else:
            reader = BatchReader(workload, flags)
            for word in descriptor.words(source):
                reader.word(word, "", Path())
    if not workload.counts:
        raise ArgumentError("; ".join(["the sources hold no problem that can be run", *workload.skipped[:3]]))
    if training:
        workload.add_gradients()
    return workload


def _read_file(file: BinaryIO, name: str, workload: Workload, flags: dict[str, str], shapes: Shapes) -> None:
    start = file.read(3)
    if _MODEL.match(start):
        require_onnx(name)
        from .onnx.inputs import Given
        from .onnx.listing import add_problems
        from .onnx.model import Model

        given = Given(shapes, int(flags.get("mb", 0)) or None)
        add_problems(Model(start + file.read(), name, Path(name)), given, workload, flags["layout"])
        return
    lines = text.as_lines(start + file.read(text.MAX_BYTES), name)
    if _is_log(lines):
        logs.read(lines, name, _LOGS, workload, flags)
    else:
        BatchReader(workload, flags).lines(lines, name, Path(name).parent)


def require_onnx(name: str) -> None:
    if not all(map(importlib.util.find_spec, ("onnx", "onnx_ir"))):
        raise SetupError(f"{name} is an ONNX model; to read it, run `pip install 'convsmith[onnx]'`")


def _is_log(lines: Sequence[str]) -> bool:
    """A batch file may quote a log in its comments, and a log may have a root prompt before each command."""
    marked = [line for line in lines if any(log.mark.search(line) for log in _LOGS)]
    if any(log.mark.search(line) for line in without_comments(marked) for log in _LOGS):
        return True
    return bool(marked) and not any(
        re.search(r"[io]c_*[0-9]|--batch=", line) for line in without_comments(lines)
    )


def _exists(source: str) -> bool:
    try:
        return Path(source).exists()
    except (OSError, ValueError):
        return False

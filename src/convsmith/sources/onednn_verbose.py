"""What oneDNN prints with ONEDNN_VERBOSE=1, from the days of MKL-DNN on."""

import re
from collections.abc import Iterator

from convsmith.core import descriptor
from convsmith.core.errors import ArgumentTypeError, UnsupportedError
from convsmith.core.problem import Problem

from . import attributes
from .logs import Entry

MARK = re.compile(r"(onednn|dnnl|mkldnn)_verbose\s*,")
_DIRECTIONS = {"forward": "FWD_I", "backward_data": "BWD_D", "backward_weights": "BWD_W"}


def problems(entry: Entry, flags: dict[str, str]) -> Iterator[Problem]:
    line = entry.text
    fields = [field.strip() for field in line.split(",")]
    kind = next((field for field in fields if field in ("convolution", "deconvolution")), None)
    if kind is None and not entry.is_ended and not re.fullmatch(r"[0-9.e+-]+", fields[-1]):
        entry.note("a line that is cut short")
    if kind is None or "exec" not in fields[: fields.index(kind)]:
        return
    shape = next(
        (field for field in fields if re.fullmatch(r"(g[0-9]+_?)?mb[0-9]+_?\w*ic[\w-]+", field)), None
    )
    passes = [
        key for field in fields for key in _DIRECTIONS if re.fullmatch(f"{key}(_training|_inference)?", field)
    ]
    if not shape or not passes or shape == fields[-1]:  # a time follows, unless the line was cut
        raise UnsupportedError("a line that is cut or garbled; expected a direction, a descriptor and a time")
    types = dict(re.findall(r"(?:^|[ ,])(?:diff_)?(src|wei|dst)[_:]([a-z0-9_]+):", line))
    first, last = ("dst", "src") if passes[0] == "backward_data" else ("src", "dst")
    direction, chosen = _DIRECTIONS[passes[0]], [types.get(key, "f32") for key in (first, "wei", last)]
    if kind == "deconvolution":  # the data gradient of the convolution from its outputs to its inputs
        direction = {"FWD_I": "BWD_D", "BWD_D": "FWD_I"}.get(direction, direction)
        shape = re.sub(r"[io](?=[cdhw][0-9])", lambda letter: "io"[letter[0] == "i"], shape)
    own: dict[str, str] = {key: flags[key] for key in ("layout", "mb") if key in flags}
    own |= {"dir": direction, "dt": ":".join(chosen)}
    try:
        plain = Problem(**descriptor.arguments(shape, own))
    except (UnsupportedError, ArgumentTypeError) as error:
        raise UnsupportedError(f"{shape}: {error}") from error
    listed = re.search(r"post[-_]ops:'?([^' ,]*)", line)
    fused, left = attributes.fused(listed[1] if listed else "", plain)
    if left:
        entry.note(f"the post-ops {'+'.join(left)} of {shape}, which can't be fused; the convolution is kept")
    yield Problem(**descriptor.arguments(shape, own | fused)) if fused else plain

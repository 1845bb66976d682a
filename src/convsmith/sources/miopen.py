"""MIOpenDriver's command lines, as MIOPEN_ENABLE_LOGGING_CMD=1 prints them."""

import re
from collections.abc import Callable, Iterator

from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.geometry import transposed_axes
from convsmith.core.layout import Layout
from convsmith.core.problem import Problem

MARK = re.compile(r"MIOpenDriver(\.exe)?[\"']?\s+[A-Za-z]")
_TYPES = {"conv": "float32", "convfp16": "float16", "convint8": "int8"}
_DIRECTIONS = {1: "forward", 2: "backward_data", 4: "backward_weight"}
_FLAGS = {  # its letter and its default
    "batchsize": ("n", 100),
    "in_channels": ("c", 3),
    "out_channels": ("k", 32),
    "group_count": ("g", 1),
    "forw": ("F", 0),
    "spatial_dim": ("_", 2),
    "mode": ("m", "conv"),
    "pad_mode": ("z", "default"),
    "in_layout": ("I", ""),
    **{
        f"{name}_{axis}": (letter, usual)
        for name, letters, usual in (
            ("in", "!HW", 32),
            ("fil", "@yx", 3),
            ("pad", "$pq", 0),
            ("conv_stride", "#uv", 1),
            ("dilation", "^lj", 1),
            ("trans_output_pad", "%YX", 0),
        )
        for axis, letter in zip("dhw", letters, strict=True)
    },
}
_NAMES = {f"-{letter}": name for name, (letter, _) in _FLAGS.items()} | {f"--{name}": name for name in _FLAGS}


def problems(line: str, flags: dict[str, str], note: Callable[[str], None]) -> Iterator[Problem]:
    _, command, *words = line.split()
    if not command.startswith("conv"):
        return
    if command not in _TYPES:
        raise UnsupportedError(f"{' '.join([command, *words])[:200]}: expected {', '.join(_TYPES)}")
    given = _options(words)

    def number(name: str, least: int = 0) -> int:
        value = str(given[name])
        if not re.fullmatch("[0-9]{1,18}", value) or int(value) < least:
            raise ArgumentError(
                f"--{name} (-{_FLAGS[name][0]}) is {value!r}; expected a number of at least {least}"
            )
        return int(value)

    if number("spatial_dim") not in (2, 3) or number("forw") > 7 or given["mode"] not in ("conv", "trans"):
        raise ArgumentError("expected --spatial_dim 2 or 3, -F from 0 to 7, and -m conv or trans")
    sizes, kernel, pads, stride, dilation, extra = (
        [number(f"{name}_{axis}") for axis in "dhw"[-number("spatial_dim") :]]
        for name in ("in", "fil", "pad", "conv_stride", "dilation", "trans_output_pad")
    )
    inputs, outputs, groups = (number(name, 1) for name in ("in_channels", "out_channels", "group_count"))
    padding: list | str = str(given["pad_mode"]) if given["pad_mode"] in ("same", "valid") else pads
    directions = dict(_DIRECTIONS)
    if given["mode"] == "trans":  # the data gradient of the convolution from its outputs to its inputs
        axes = transposed_axes(sizes, kernel, stride, padding, extra, dilation)
        sizes, padding, inputs, outputs = [a.size for a in axes], [a.padding for a in axes], outputs, inputs
        directions |= {1: _DIRECTIONS[2], 2: _DIRECTIONS[1]}
    if inputs % groups:
        raise ArgumentError(f"-g is {groups}; expected a divisor of the {inputs} channels")
    stated = {"NCHW": "channels_first", "NHWC": "channels_last"}.get(str(given["in_layout"]).replace("D", ""))
    layout = Layout.named(stated or flags["layout"])
    x_shape = layout.shape(int(flags.get("mb", 0)) or number("batchsize"), inputs, sizes)
    for bit, direction in directions.items():
        if (number("forw") or 7) & bit:
            if command == "convint8" and direction == "backward_weight":
                note("an 8-bit weight gradient, which no target takes")
                continue
            yield Problem(
                x_shape,
                (outputs, inputs // groups, *kernel),
                stride=stride,
                padding=padding,
                dilation=dilation,
                groups=groups,
                direction=direction,
                layout=layout.name,
                dtype=_TYPES[command],
            )


def _options(words: list[str]) -> dict[str, object]:
    """Every flag takes a value. Those that only steer the driver are passed over."""
    given: dict[str, object] = {name: usual for name, (_, usual) in _FLAGS.items()}
    for at in range(0, len(words), 2):
        if not words[at].startswith("-"):  # a pipe, a comment or other output follows
            break
        if at + 1 == len(words):
            raise ArgumentError(f"{words[at]} lacks its value")
        if words[at] in _NAMES:
            given[_NAMES[words[at]]] = words[at + 1].rstrip(";\"'`")
    return given

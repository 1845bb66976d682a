"""MIOpenDriver's command lines, as MIOPEN_ENABLE_LOGGING_CMD=1 prints them."""

import re
from collections.abc import Iterator, Sequence

from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.geometry import transposed_axes
from convsmith.core.layout import ALIASES, Layout
from convsmith.core.problem import Problem

from .logs import Entry

MARK = re.compile(r"MIOpenDriver(\.exe)?[\"':]?\s+[A-Za-z]")
_LOGGED = re.compile(r"LogCmd|MIOpen(\(\w+\))?:")  # by the library, which ends each command with -t
_TYPES = {"conv": "float32", "convfp16": "float16", "convbfp16": "bfloat16", "convint8": "int8"}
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
    "time": ("t", 0),
    "in_cast_type": ("U", -1),
    "wei_cast_type": ("R", -1),
    "out_cast_type": ("T", -1),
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
_STEERING = {  # these don't change the problem
    "out_layout": "O", "fil_layout": "f", "pad_val": "r", "iter": "i", "verify": "V", "wall": "w",
    "verification_cache": "C", "search": "s", "printconv": "P", "dump_output": "o", "in_data": "d",
    "weights": "e", "bias": "b", "tensor_vect": "Z", "vector_length": "L", "in_bias": "a", "dout_data": "D",
    "solution": "S", "gpualloc": "G",
}  # fmt: skip
_LETTERS = {name: letter for name, (letter, _) in _FLAGS.items()} | _STEERING
_NAMES = {spelling: name for name, letter in _LETTERS.items() for spelling in (f"-{letter}", f"--{name}")}


def problems(entry: Entry, flags: dict[str, str]) -> Iterator[Problem]:
    _, command, *words = entry.text.split()
    is_logged = bool(_LOGGED.search(entry.before))
    if not (command.startswith("conv") or "conv".startswith(command)) or "LogCmdFind" in entry.before:
        return
    if is_logged and "-t" not in words[:-1]:
        raise UnsupportedError("a line that is cut short; expected it to end with -t 1")
    if command not in _TYPES:
        raise UnsupportedError(f"{' '.join([command, *words])[:200]}: expected {', '.join(_TYPES)}")
    stated = _options(words, entry.is_ended)
    if not entry.is_ended and not {"forw", "time"} & stated.keys():
        entry.note("the end of a command that may be cut short; the driver's defaults stand for the rest")
    if cast := next((name for name in stated if "cast" in name and stated[name] != "-1"), None):
        raise UnsupportedError(f"--{cast} {stated[cast]}, which no kernel takes")
    given = {name: usual for name, (_, usual) in _FLAGS.items()} | stated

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
    inputs, outputs, groups = number("in_channels", 1), number("out_channels", 1), number("group_count") or 1
    padding: list = pads
    directions = dict(_DIRECTIONS)
    if given["mode"] == "conv" and (set(dilation) == {1} or set(kernel) == {1}):
        padding = _padding(str(given["pad_mode"]), pads, sizes, kernel, stride)
    if given["mode"] == "trans":  # the data gradient of the convolution from its outputs to its inputs
        outputs *= groups if is_logged or outputs % groups else 1  # the library logs one group's
        axes = transposed_axes(sizes, kernel, stride, padding, extra, dilation)
        sizes, padding, inputs, outputs = [a.size for a in axes], [a.padding for a in axes], outputs, inputs
        directions |= {1: _DIRECTIONS[2], 2: _DIRECTIONS[1]}
    if inputs % groups:
        raise ArgumentError(f"-g is {groups}; expected a divisor of the {inputs} channels")
    layout = Layout.named(given["in_layout"] if given["in_layout"] in ALIASES else flags["layout"])
    x_shape = layout.shape(int(flags.get("mb", 0)) or number("batchsize"), inputs, sizes)
    for bit, direction in directions.items():
        if (number("forw") or 7) & bit:
            if command == "convint8" and direction == "backward_weight":
                entry.note("an 8-bit weight gradient, which no target takes")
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


def _padding(
    mode: str, pads: list[int], sizes: Sequence[int], kernel: Sequence[int], stride: Sequence[int]
) -> list[int]:
    """The driver's "same" pads both sides alike, and drops the odd one."""
    if mode not in ("default", "same", "valid"):
        raise ArgumentError(f"--pad_mode (-z) is {mode!r}; expected default, same or valid")
    same = [max(k - (size % s or s), 0) // 2 for size, k, s in zip(sizes, kernel, stride, strict=True)]
    return {"default": pads, "same": same, "valid": [0] * len(pads)}[mode]


def _options(words: list[str], is_ended: bool) -> dict[str, object]:
    """Every flag takes a value."""
    given: dict[str, object] = {}
    for at in range(0, len(words), 2):
        if not words[at].startswith("-"):  # a pipe, a comment or other output follows
            break
        if at + 1 == len(words):
            raise (ArgumentError if is_ended else UnsupportedError)(f"{words[at]} lacks its value")
        if words[at] not in _NAMES:
            raise UnsupportedError(f"a command with {words[at][:40]}, which MIOpenDriver's conv doesn't have")
        given[_NAMES[words[at]]] = words[at + 1].rstrip(";\"'`")
    return given

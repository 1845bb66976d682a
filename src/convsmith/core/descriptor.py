"""benchdnn's convolution descriptors, with flags of our own for what they can't say."""

import re
import warnings
from typing import Any

from .elements import ELEMENTS, FLOAT_TYPES, QUANTIZED_TYPES, UNROUNDED_TYPES
from .errors import ArgumentError, UnsupportedError
from .geometry import Axis
from .layout import Layout

DIRECTIONS = {
    "FWD_I": "forward",
    "FWD_B": "forward",
    "FWD_D": "forward",
    "BWD_D": "backward_data",
    "BWD_W": "backward_weight",
    "BWD_WB": "backward_weight",
}
TYPES = {ELEMENTS[name].short: name for name in (*FLOAT_TYPES, *QUANTIZED_TYPES, *UNROUNDED_TYPES)}
FLAGS = ("dir", "dt", "cfg", "mb", "layout", "activation", "flip", "residual")

_WORD = re.compile(r'(?:"[^"\n]*"|[^\s"])+|"')
_ENTRY = re.compile(r"_*(mb|ic|oc|g|[ioksdp][dhw])(-?[0-9]{1,18})_*")


def words(text: str) -> list[str]:
    """Split at white space outside quotes."""
    return _WORD.findall(text)


def parse(text: str, layout: str) -> dict[str, Any]:
    """The arguments of the `Problem` that `text` describes."""
    flags = dict(read_flag(word) for word in words(text) if word.startswith("--"))
    shapes = [word for word in words(text) if not word.startswith("--")]
    if len(shapes) != 1:
        raise ArgumentError(f"{text!r} holds {len(shapes)} descriptors; expected one, like ic16ih28oc32kh3")
    return arguments(shapes[0], {"layout": layout, **flags})


def read_flag(word: str) -> tuple[str, str]:
    key, equals, value = word[2:].partition("=")
    if key not in FLAGS:
        raise ArgumentError(f"unknown flag {word!r}; expected one of --{', --'.join(FLAGS)}")
    return "dt" if key == "cfg" else key, value if equals else "true"


def arguments(shape: str, flags: dict[str, str]) -> dict[str, Any]:
    entries, name = _entries(shape)
    batch, groups = _batch(flags) or entries.get("mb", 2), entries.get("g", 1)
    for key in ("ic", "oc"):
        if key not in entries:
            raise ArgumentError(f"{shape!r} lacks {key}; expected a descriptor like ic16ih28oc32kh3")
        if entries[key] % groups:
            raise ArgumentError(f"{key} is {entries[key]} in {shape!r}; expected a multiple of g{groups}")
    axes = _axes(entries, shape)
    direction = _lookup("dir", flags.get("dir", "FWD_B").upper(), DIRECTIONS)
    switch = {"true": True, "false": False}
    return {
        "x_shape": Layout.named(flags["layout"]).shape(batch, entries["ic"], [a.size for a in axes]),
        "w_shape": (entries["oc"], entries["ic"] // groups, *(a.kernel for a in axes)),
        "stride": [a.stride for a in axes],
        "padding": [_padding(a) for a in axes],
        "dilation": [a.dilation for a in axes],
        "groups": groups,
        "direction": direction,
        "layout": flags["layout"],
        **_types(flags.get("dt", "f32"), direction),
        "flip": _lookup("flip", flags.get("flip", "false"), switch),
        "activation": None if flags.get("activation", "none") == "none" else flags["activation"],
        "residual": _lookup("residual", flags.get("residual", "false"), switch),
        "name": name,
    }


def _padding(axis: Axis) -> tuple[int, int]:
    """A descriptor leaves the trailing padding open. For other sizes, it is most likely the leading one."""
    return (axis.before, axis.before) if 0 <= axis.before - axis.after < axis.stride else axis.padding


def render(problem: Any) -> str:
    types = [ELEMENTS[t].short for t in (problem.dtype, problem.w_dtype, problem.out_dtype)]
    direction = next(key for key, long in DIRECTIONS.items() if long == problem.direction)
    flags = [f"--dir={direction}", f"--dt={types[0] if problem.dtype in FLOAT_TYPES else ':'.join(types)}"]
    flags += [f"--layout={problem.layout}"] * (problem.layout != "channels_last")
    flags += [f"--activation={problem.activation}"] * bool(problem.activation)
    flags += ["--flip"] * problem.flip + ["--residual"] * problem.residual

    def entries(key: str, field: str, usual: int | None = None, shift: int = 0) -> str:
        values = [getattr(axis, field) for axis in problem._axes]
        if all(value == usual for value in values):
            return ""
        return "".join(f"{key}{a}{v + shift}" for a, v in zip("dhw"[-len(values) :], values, strict=True))

    shape = f"g{problem.groups}" * (problem.groups > 1)
    shape += f"mb{problem.batch}ic{problem.w_shape[1] * problem.groups}{entries('i', 'size')}"
    shape += f"oc{problem.w_shape[0]}{entries('o', 'out')}{entries('k', 'kernel')}"
    shape += entries("s", "stride", 1) + entries("d", "dilation", 1, -1) + entries("p", "before")
    return " ".join([*flags, shape])


def as_in_benchdnn(shape: str, flags: dict[str, str]) -> str:
    """The text that its `--match` searches: no defaults, and one axis for a square or a cube."""
    entries, name = _entries(shape)
    axes, batch = _axes(entries, shape), _batch(flags) or entries.get("mb", 2)
    named = list(zip("dhw"[-len(axes) :], axes, strict=True))[: 1 if len(set(axes)) == 1 else None]

    def each(key: str, field: str, is_shown: bool = True, shift: int = 0) -> str:
        return "".join(f"{key}{letter}{getattr(axis, field) + shift}" for letter, axis in named) * is_shown

    usual = {"dir": "FWD_B", "dt": "f32"}
    text = "--conv " + "".join(
        f"--{key}={flags[key]} " for key in usual if flags.get(key, usual[key]) != usual[key]
    )
    text += f"g{entries.get('g')}" * ("g" in entries) + f"mb{batch}" * (batch != 2)
    text += f"ic{entries.get('ic')}{each('i', 'size')}"
    text += f"oc{entries.get('oc')}{each('o', 'out')}{each('k', 'kernel')}"
    text += each("s", "stride", any(axis.stride > 1 for axis in axes)) + each("p", "before")
    text += each("d", "dilation", any(axis.dilation > 1 for axis in axes), -1)
    return text + f'n"{name}"' * bool(name)


def _batch(flags: dict[str, str]) -> int:
    if not re.fullmatch("[0-9]{1,18}", flags.get("mb", "0")):
        raise ArgumentError(f"--mb is {flags['mb']!r}; expected a number")
    return int(flags.get("mb", 0))


def _lookup(flag: str, value: str, table: dict[str, Any]) -> Any:
    if value not in table:
        raise UnsupportedError(f"--{flag} holds {value!r}; expected one of {', '.join(table)}")
    return table[value]


def _types(text: str, direction: str) -> dict[str, str]:
    joined = re.fullmatch(
        r"([a-z]+[0-9]+)([a-z]+[0-9]+)?([a-z]+[0-9]+)?(?:_wino|_full)?", text.lower()
    )  # --cfg
    keys = list(filter(None, joined.groups())) if joined else text.split(":")
    if len(keys) not in (1, 3):
        raise ArgumentError(f"--dt is {text!r}; expected one type or three, like f32 or u8:s8:s32")
    names = [_lookup("dt", key, TYPES) for key in keys * (3 // len(keys))]
    if direction == "backward_data" and names[0] in UNROUNDED_TYPES:  # benchdnn names the result first here
        names.reverse()
    return dict(zip(("dtype", "w_dtype", "out_dtype"), names, strict=True))


def _entries(shape: str) -> tuple[dict[str, int], str | None]:
    entries: dict[str, int] = {}
    at = 0
    while at < len(shape) and shape[at] != "n":
        entry = _ENTRY.match(shape, at)
        if not entry:
            raise ArgumentError(
                f"can't read {shape[at : at + 40]!r} in descriptor {shape[:200]!r}; "
                "expected keys and numbers, like mb1ic16ih28oc32kh3"
            )
        key, value = entry[1], int(entry[2])
        least = 0 if key == "mb" or key[0] == "d" else 1
        if key[0] != "p" and value < least:
            raise ArgumentError(f"{key} is {value} in {shape!r}; expected at least {least}")
        if entries.get(key, value) != value:
            warnings.warn(f"{shape!r} gives {key} twice; the last holds, as in benchdnn", stacklevel=2)
        entries[key] = value
        at = entry.end()
    return entries, shape[at + 1 :].strip('"') or None


def _axes(entries: dict[str, int], shape: str) -> list[Axis]:
    stated = {key for key, value in entries.items() if value != {"s": 1, "d": 0}.get(key[0])}
    given = "".join(a for a in "dhw" if any(key + a in stated for key in "ioksdp"))
    # A lone h is a square and a lone d a cube.
    letters = {"w": "w", "h": "hh", "hw": "hw", "d": "ddd", "dhw": "dhw"}.get(given)
    if letters is None:
        raise ArgumentError(f"{shape!r} has axes {given or 'none'}; expected w, h, h and w, d, or all three")
    return [_axis(entries, letter, shape) for letter in letters]


def _axis(entries: dict[str, int], letter: str, shape: str) -> Axis:
    size, out, kernel, stride, gap, before = (entries.get(key + letter) for key in "ioksdp")
    if size is None or kernel is None:
        raise ArgumentError(f"{shape!r} lacks {'k' if size else 'i'}{letter}")
    axis = Axis(size, out or 0, kernel, stride or 1, (gap or 0) + 1, before or 0)
    if out is None:
        axis = axis._replace(out=int((size - axis.span + 2 * axis.before) / axis.stride) + 1)
        if axis.out < 1:
            raise ArgumentError(f"in {shape!r} the kernel spans {axis.span}, more than the padded input")
    elif before is None:
        axis = axis._replace(before=int(axis.after / 2))
    return axis

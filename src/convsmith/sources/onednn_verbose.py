"""What oneDNN prints with ONEDNN_VERBOSE=1, from the days of MKL-DNN on."""

import re
from collections.abc import Callable, Iterator

from convsmith.core import descriptor
from convsmith.core.errors import ArgumentError, UnsupportedError
from convsmith.core.problem import Problem

MARK = re.compile(r"(onednn|dnnl|mkldnn)_verbose\s*,")
_DIRECTIONS = {"forward": "FWD_I", "backward_data": "BWD_D", "backward_weights": "BWD_W"}
_ACTIVATIONS = {
    "relu": "relu",
    "relu:0": "relu",
    "relu:0.01": "leaky_relu",
    "bounded_relu:6": "relu6",
    "clip:0:6": "relu6",
    "clip_v2:0:6": "relu6",
    "hardswish": "hardswish",
    "hardswish:0.166667:0.5": "hardswish",
    "logistic": "sigmoid",
    "swish:1": "silu",
    "gelu_erf": "gelu",
}


def problems(line: str, flags: dict[str, str], note: Callable[[str], None]) -> Iterator[Problem]:
    fields = [field.strip() for field in line.split(",")]
    kind = next((field for field in fields if field in ("convolution", "deconvolution")), None)
    if kind is None or "exec" not in fields[: fields.index(kind)]:
        return
    shape = next(
        (field for field in fields if re.fullmatch(r"(g[0-9]+_?)?mb[0-9]+_?\w*ic[\w-]+", field)), None
    )
    passes = [
        key for field in fields for key in _DIRECTIONS if re.fullmatch(f"{key}(_training|_inference)?", field)
    ]
    if not shape or not passes or shape == fields[-1]:  # a time follows, unless the line was cut
        raise ArgumentError("the line is cut or garbled; expected a direction, a descriptor and a time")
    types = dict(re.findall(r"(?:^|[ ,])(?:diff_)?(src|wei|dst)[_:]([a-z0-9_]+):", line))
    first, last = ("dst", "src") if passes[0] == "backward_data" else ("src", "dst")
    direction, chosen = _DIRECTIONS[passes[0]], [types.get(key, "f32") for key in (first, "wei", last)]
    if kind == "deconvolution":  # the data gradient of the convolution from its outputs to its inputs
        direction = {"FWD_I": "BWD_D", "BWD_D": "FWD_I"}.get(direction, direction)
        shape = re.sub(r"[io](?=[cdhw][0-9])", lambda letter: "io"[letter[0] == "i"], shape)
    if not (len(set(chosen)) == 1 or (chosen[0] in ("u8", "s8") and chosen[2] in ("u8", "s8", "s32"))):
        raise UnsupportedError(
            f"{shape}: its types are {':'.join(chosen)}; expected f32, f16, or 8 bits to 8 or 32"
        )
    own = {key: flags[key] for key in ("layout", "mb") if key in flags} | {
        "dir": direction,
        "dt": ":".join(chosen),
    }
    fused, left = _fused(line, can_add=direction == "FWD_I" and chosen[0][0] == "f")
    if fused.get("activation") not in (None, "relu") and chosen[0][0] != "f":
        left.insert(0, fused.pop("activation"))
    try:
        problem = Problem(**descriptor.arguments(shape, own | fused))
    except UnsupportedError as error:
        raise UnsupportedError(f"{shape}: {error}") from error
    if left:
        note(f"the post-ops {'+'.join(left)} of {shape}, which can't be fused; the convolution is kept")
    yield problem


def _fused(line: str, can_add: bool) -> tuple[dict[str, str], list[str]]:
    """The flags for the leading post-ops that a kernel can do, and the post-ops that are left."""
    listed = re.search(r"post[-_]ops:'?([^' ,]*)", line)
    left, flags = [each for each in re.split("[+;]", listed[1] if listed else "") if each], {}
    if can_add and left and left[0] in ("sum", "sum:1"):
        flags["residual"], left = "true", left[1:]
    if left and (activation := _ACTIVATIONS.get(left[0].removeprefix("eltwise_"))):
        flags["activation"], left = activation, left[1:]
    return flags, left

"""Resize and Upsample, one axis at a time, as tables of which inputs each output takes and their weights."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from convsmith.core import graph
from convsmith.core.errors import UnsupportedError
from convsmith.core.graph import Node

from .call import Call, translates
from .shapes import picks, repeated

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


@translates("Resize", "Upsample")
def _resize(call: Call) -> Node:
    x, options, counts = call[0], call.options, [1] * call[0].rank
    if is_old := call.operator == "Upsample" or call.opset < 11:
        options = options | {"coordinate_transformation_mode": "asymmetric"}
    for axis, (out, scale) in sorted(_targets(call, is_old).items(), key=lambda each: each[1][1]):
        size = x.shape[axis]
        if out == size and scale == 1:
            continue
        at = _coordinates(options.get("coordinate_transformation_mode", "half_pixel"), size, out, scale)
        if options.get("mode", "nearest") != "nearest":
            call.real()
            x = graph.resample(x, axis, *_taps(at, size, scale, options))
            continue
        usual = ("ceil" if scale < 1 else "floor") if is_old else "round_prefer_floor"
        nearest = _ROUNDINGS[options.get("nearest_mode", usual)](at).clip(0, size - 1).astype("int64")
        if np.array_equal(nearest, np.arange(size).repeat(out // size)):
            counts[axis] = out // size
        else:
            x = picks(x, axis, nearest)
    return repeated(x, counts, each_element=True)


def _targets(call: Call, is_old: bool) -> dict[int, tuple[int, float]]:
    """The size and the scale for each axis."""
    shape, scales = call[0].shape, call.numbers(1 if is_old else 2, "scales")
    axes = call.axes(call.options.get("axes", range(len(shape))))
    if scales:
        sizes = [
            int(np.float32(scale) * np.float32(shape[axis])) for axis, scale in zip(axes, scales, strict=True)
        ]
    else:
        sizes = call.numbers(3)
        scales = [size / shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        if (policy := call.options.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [int(scales[0] * shape[axis] + 0.5) for axis in axes]
    return dict(zip(axes, zip(sizes, scales, strict=True), strict=True))


def _coordinates(mode: str, size: int, out: int, scale: float) -> np.ndarray:
    """In float32, as ONNX Runtime has them, so that a tie between two neighbours falls the same way."""
    at, factor = np.arange(out, dtype="float32"), np.float32(scale)
    centred = (at + 0.5) / factor - 0.5
    modes = {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + np.float32(size / 2 * (1 - out / (scale * size))),
        "pytorch_half_pixel": centred * (out > 1),
        "align_corners": at * (size - 1) / max(out - 1, 1),
        "asymmetric": at / factor,
        "tf_half_pixel_for_nn": (at + 0.5) / factor,
    }
    if mode not in modes:
        raise UnsupportedError(f"its coordinates are {mode}")
    return np.asarray(modes[mode])


def _taps(at: np.ndarray, size: int, scale: float, options: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    is_cubic, a = options["mode"] == "cubic", options.get("cubic_coeff_a", -0.75)
    sharpness = min(scale, 1) if options.get("antialias") else 1
    reach = math.ceil((2 if is_cubic else 1) / sharpness)
    table = np.floor(at)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(table - at[:, None]) * sharpness
    weights = np.maximum(1 - d, 0)
    if is_cubic:
        weights = np.where(
            d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a * (d < 2)
        )
    if options.get("exclude_outside"):
        weights = weights * ((table >= 0) & (table < size))
    return table.clip(0, size - 1), weights / weights.sum(axis=1, keepdims=True)

"""Resize and Upsample, one axis at a time, as tables of which inputs each output takes and their weights."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from convsmith.core import graph
from convsmith.core.errors import UnsupportedError
from convsmith.core.graph import Node, Run
from convsmith.core.sizes import Dim, NeedsNumberError, is_open

from .call import Call, translates
from .shapes import picks, repeated

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}
STAND_IN = 16  # for a size that comes with the call


@translates("Resize", "Upsample")
def _resize(call: Call) -> Node:
    x, options, counts = call[0], call.options, [1] * call[0].rank
    if is_old := call.operator == "Upsample" or call.opset < 11:
        options = options | {"coordinate_transformation_mode": "asymmetric"}
    for axis, (out, scale) in sorted(_targets(call, is_old).items(), key=lambda each: each[1][1]):
        size = x.shape[axis]
        if out == size and scale == 1:
            continue
        if is_open(size):  # a whole factor treats every size alike
            size, out = STAND_IN, STAND_IN * int(scale)
        at = _coordinates(options.get("coordinate_transformation_mode", "half_pixel"), size, out, scale)
        if options.get("mode", "nearest") != "nearest":
            call.real()
            resample = _by_phases if is_open(x.shape[axis]) else graph.resample
            x = resample(x, axis, *_taps(at, size, scale, options))
            continue
        usual = ("ceil" if scale < 1 else "floor") if is_old else "round_prefer_floor"
        nearest = _ROUNDINGS[options.get("nearest_mode", usual)](at).clip(0, size - 1).astype("int64")
        if np.array_equal(nearest, np.arange(size).repeat(out // size)):
            counts[axis] = out // size
        elif is_open(x.shape[axis]):
            x = _by_phases(x, axis, nearest[:, None], np.ones((out, 1)))
        else:
            x = picks(x, axis, nearest.tolist())
    return repeated(x, counts, each_element=True)


def _targets(call: Call, is_old: bool) -> dict[int, tuple[Dim, float]]:
    """The size and the scale for each axis."""
    shape, scales = call[0].shape, call.numbers(1 if is_old else 2, "scales")
    axes = call.axes(call.options.get("axes", range(len(shape))))
    if scales:
        sizes = [_scaled(shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)]
    else:
        sizes = call.numbers(3)
        scales = [_factor(shape[axis], size) for axis, size in zip(axes, sizes, strict=True)]
        if (policy := call.options.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales = [(min if policy == "not_larger" else max)(scales)] * len(axes)
            sizes = [int(scales[0] * shape[axis] + 0.5) for axis in axes]
    return dict(zip(axes, zip(sizes, scales, strict=True), strict=True))


def _scaled(size: Dim, scale: float) -> Dim:
    return size * int(scale) if scale == int(scale) else int(np.float32(scale) * np.float32(int(size)))


def _factor(size: Dim, out: Dim) -> float:
    return float(out // size if out % size == 0 else out / size)


def _by_phases(x: Node, axis: int, table: np.ndarray, weights: np.ndarray) -> Node:
    """From the stand-in's table: each input's outputs weigh its neighbours alike, and the edges repeat."""
    factor, size, middle = len(table) // STAND_IN, x.shape[axis], STAND_IN // 2
    matrix = np.zeros((len(table), STAND_IN))
    np.add.at(matrix, (np.arange(len(table))[:, None], table.astype("int64")), weights)
    own = matrix[middle * factor : (middle + 1) * factor]
    shifts = (np.flatnonzero(own.any(axis=0)) - middle).tolist()
    edged = np.eye(STAND_IN)[(np.arange(STAND_IN)[:, None] + shifts).clip(0, STAND_IN - 1)]
    if not np.allclose((own[:, np.add(shifts, middle)] @ edged).reshape(matrix.shape), matrix, atol=1e-5):
        raise NeedsNumberError
    reach, (head, tail) = max(map(abs, shifts)), (x.shape[:axis], x.shape[axis + 1 :])
    pairs = [(reach * (i == axis),) * 2 for i in range(x.rank)]
    operands = x, graph.constant(np.zeros((), x.dtype))
    padded = Node(
        "pad", operands, (*head, size + 2 * reach, *tail), x.dtype, {"pairs": pairs, "mode": "edge"}
    )
    terms = (
        graph.reshape(graph.sliced(padded, axis, Run(reach + shift, size)), (*head, size, 1, *tail))
        * own[:, middle + shift].astype("float32").reshape(factor, *[1] * len(tail))
        for shift in shifts
    )
    result = graph.reshape(functools.reduce(Node.__add__, terms), (*head, size * factor, *tail))
    return graph.converted(result, x.dtype)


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

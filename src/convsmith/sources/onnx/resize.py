"""`Resize`, `Upsample` and `GridSample`. Coordinates are in float32, as ONNX Runtime has them."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from convsmith.core.errors import UnsupportedError
from convsmith.core.sizes import Dim, are_equal, is_dynamic, larger, require, smaller, typical
from convsmith.graph import resize
from convsmith.graph.concat import stack
from convsmith.graph.elementwise import Operand, apply, where
from convsmith.graph.matmul import matmul
from convsmith.graph.structure import Tensor, constant
from convsmith.graph.views import along, expand, move_axis, repeated, reshape

from .call import Call, translates

TIE = 1e-6  # ONNX Runtime takes a coordinate that is this close to a half for a tie
PROVED_SIZES = 1 << 16  # up to which a fraction is held against float32's product


def _rounded(at: Tensor, at_tie: Tensor) -> Tensor:
    is_tie = apply("less_equal", apply("abs", at - apply("floor", at) - 0.5), TIE)
    return where(is_tie, at_tie, apply("floor", at + 0.5))


_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "floor": lambda at: apply("floor", at),
    "ceil": lambda at: apply("ceil", at),
    "round_prefer_floor": lambda at: _rounded(at, apply("floor", at)),
    "round_prefer_ceil": lambda at: _rounded(at, apply("ceil", at)),
}


@translates("Resize", "Upsample")
def _resize(call: Call) -> Tensor:
    x, counts, is_old = call[0], [1] * call[0].rank, call.operator == "Upsample" or call.opset < 11
    mode, targets = call.option("mode", "nearest"), _targets(call, is_old)
    transformation = "asymmetric" if is_old else call.option("coordinate_transformation_mode", "half_pixel")
    cubic, antialias, excludes = (
        call.option("cubic_coeff_a", resize.CUBIC),
        call.option("antialias"),
        call.option("exclude_outside"),
    )
    call.ignores("nearest_mode", "extrapolation_value", 1)  # the last two concern crops
    for axis, (out, scale) in sorted(
        targets.items(), key=lambda each: typical(each[1][0]) / typical(x.shape[each[0]])
    ):
        at = _coordinates(transformation, call[0].shape[axis], out, scale)
        if out == x.shape[axis] and scale == 1:
            continue
        if mode != "nearest":
            sharpness = min(_number(scale), 1) if antialias else 1
            call.real()
            x = resize.interpolated(
                x, axis, at, cubic if mode == "cubic" else None, sharpness, excludes_outside=bool(excludes)
            )
            continue
        usual = ("ceil" if _number(scale) < 1 else "floor") if is_old else "round_prefer_floor"
        rounding = _ROUNDINGS[call.option("nearest_mode", usual)]
        is_whole = isinstance(scale, float) and scale.is_integer() and transformation != "align_corners"
        if is_whole and not rounding(_coordinates(transformation, 1, int(scale), scale)).value.any():
            counts[axis] = int(scale)  # what holds for the first element's copies holds for every element's
        else:
            x = resize.nearest(x, axis, rounding(at))
    return repeated(x, counts, each_element=True)


def _targets(call: Call, is_old: bool) -> dict[int, tuple[Dim, Operand]]:
    """Returns the size and the scale of each axis. A scale that follows from changing sizes is a tensor."""
    shape, scales = call[0].shape, call.numbers(1 if is_old else 2, "scales")
    axes = call.axes(call.option("axes", range(len(shape))))
    if scales:
        call.ignores(3)
        sizes = [_scaled(shape[axis], _number(scale)) for axis, scale in zip(axes, scales, strict=True)]
        if all(are_equal(size, shape[axis]) for axis, size in zip(axes, sizes, strict=True)):
            scales = [1.0] * len(axes)  # ONNX Runtime copies a tensor that keeps its shape
    else:
        sizes = call.numbers(3)
        scales = [_factor(shape[axis], size) for axis, size in zip(axes, sizes, strict=True)]
        if (policy := call.option("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scales = [(min if policy == "not_larger" else max)(map(_number, scales))] * len(axes)
            sizes = [int(np.float32(scales[0]) * np.float32(int(shape[axis])) + 0.5) for axis in axes]
    return dict(zip(axes, zip(sizes, scales, strict=True), strict=True))


def _number(scale: Any) -> float:
    if not isinstance(scale, float):
        raise UnsupportedError("its scale changes with the sizes")
    return scale


def _scaled(size: Dim, scale: float) -> Dim:
    """Returns float32's product, rounded down.

    A changing size takes a fraction that is proved to give the same.
    """
    if not is_dynamic(size):
        return int(np.float32(scale) * np.float32(size))
    if Fraction(scale).denominator <= 64:
        return size * Fraction(scale).numerator // Fraction(scale).denominator
    sizes = np.arange(PROVED_SIZES)
    wanted = (np.float32(scale) * sizes.astype("float32")).astype("int64")

    def reach(fraction: Fraction) -> int:
        return int(np.argmax(np.append(sizes * fraction.numerator // fraction.denominator != wanted, True)))

    best = max(Fraction(scale).limit_denominator(1000), Fraction(scale), key=reach)
    require(reach(best) - 1 - size, "rounds its size in floating point", is_assumption=True)
    return size * best.numerator // best.denominator


def _factor(size: Dim, out: Dim) -> Operand:
    if not is_dynamic(size, out):
        return float(np.float32(out) / np.float32(size))
    for factor in {typical(out) // typical(size)} - {0}:
        if size * factor == out:
            return float(factor)
    return constant(out, "float32") / constant(size, "float32")


def _coordinates(mode: str, size: Dim, out: Dim, scale: Operand) -> Tensor:
    at = resize.positions(out)
    modes: dict[str, Callable[[], Tensor]] = {
        "half_pixel": lambda: (at + 0.5) / scale - 0.5,
        "half_pixel_symmetric": lambda: (
            (1 - constant(out, "float32") / (constant(size, "float32") * scale)) * size / 2
            + (at + 0.5) / scale
            - 0.5
        ),
        "pytorch_half_pixel": lambda: ((at + 0.5) / scale - 0.5) * smaller(out - 1, 1),
        "align_corners": lambda: at * (size - 1) / larger(out - 1, 1),
        "asymmetric": lambda: at / scale,
        "tf_half_pixel_for_nn": lambda: (at + 0.5) / scale,
    }
    if mode not in modes:
        raise UnsupportedError(f"its coordinates are {mode}")
    return modes[mode]()


@translates("GridSample")
def _grid_sample(call: Call) -> Tensor:
    mode, padding = call.option("mode", "linear").removeprefix("bi"), call.option("padding_mode", "zeros")
    return resize.grid_sample(call.real(), call.real(1), mode, padding, bool(call.option("align_corners")))


@translates("AffineGrid")
def _affine_grid(call: Call) -> Tensor:
    batch, _, *sizes = call.numbers(1)

    def coordinate(axis: int, size: Dim) -> Tensor:
        at = resize.positions(size) * 2
        at = at / larger(size - 1, 1) - 1 if call.option("align_corners") else (at + 1) / size - 1
        return expand(along(at, axis, len(sizes)), sizes)

    points = stack(
        [expand(constant(1, "float32"), sizes), *map(coordinate, range(len(sizes)), sizes)][::-1], -1
    )
    moved = matmul(reshape(points, (math.prod(sizes), len(sizes) + 1)), move_axis(call.real(), 1, 2))
    return reshape(moved, (batch, *sizes, len(sizes)))

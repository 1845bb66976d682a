"""Conversions between real numbers and integer codes, by ONNX's rules."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from convsmith.core.errors import UnsupportedError

from .elementwise import apply, cast, clip
from .operation import Arrays, Operation, Region, TensorType, broadcast_region
from .structure import Node, Tensor, one

CODE_TYPES = ("uint8", "int8", "uint16", "int16")


class Conversion(Operation):
    """A change to or from quantized values.

    Its inputs are x, and a scale and a zero point that broadcast to it.
    """

    def input_regions(self, result: Region, *inputs: TensorType) -> tuple[Region, ...]:
        return tuple(broadcast_region(result, inputs[0].shape, each.shape) for each in inputs)


@dataclass(frozen=True)
class Quantize(Conversion):
    name: ClassVar[str] = "quantize"
    quantizes: ClassVar[bool] = True

    def result_types(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> tuple[TensorType]:
        return (TensorType(x.shape, zero_point.dtype),)

    def reference(self, x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> Arrays:
        limits = np.iinfo(zero_point.dtype)
        return (np.clip(np.rint(x / scale) + zero_point, limits.min, limits.max).astype(zero_point.dtype),)

    def decomposed(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        steps, zero = cast(self.steps(x, scale, zero_point), "int32"), cast(zero_point, "int32")
        return cast(steps if _is_all(zero, 0) else steps + zero, zero_point.dtype)

    @staticmethod
    def steps(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        """Returns the codes less their zero point, as floats."""
        limits, zero = np.iinfo(zero_point.dtype), cast(zero_point, x.dtype)
        steps = x if _is_all(scale, 1) else x / scale
        steps = apply("at_least", apply("at_most", steps, int(limits.max) - zero), int(limits.min) - zero)
        return apply("round_small", steps)


@dataclass(frozen=True)
class Dequantize(Conversion):
    """It doesn't fold, so that a convolution can still find its weights' codes."""

    name: ClassVar[str] = "dequantize"
    folds: ClassVar[bool] = False

    def result_types(self, x: TensorType, scale: TensorType, zero_point: TensorType) -> tuple[TensorType]:
        return (TensorType(x.shape, scale.dtype),)

    def reference(self, x: np.ndarray, scale: np.ndarray, zero_point: np.ndarray) -> Arrays:
        return ((x.astype(scale.dtype) - zero_point.astype(scale.dtype)) * scale,)

    def decomposed(self, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        real = cast(x, scale.dtype)
        return (real if _is_all(zero_point, 0) else real - cast(zero_point, scale.dtype)) * scale


def _is_all(x: Tensor, number: float) -> bool:
    return x.is_known and bool((x.value == number).all())


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    if zero_point.dtype not in CODE_TYPES or (x.dtype, scale.dtype) != ("float32", "float32"):
        raise UnsupportedError(f"it quantizes {x.dtype} to {zero_point.dtype}")
    return one(Quantize(), x, scale, zero_point)


def dequantize(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    if x.dtype not in (*CODE_TYPES, "int32") or scale.dtype != "float32":
        raise UnsupportedError(f"it dequantizes {x.dtype} with scales of {scale.dtype}")
    return Node(Dequantize(), [x, scale, zero_point]).result


def is_weight(x: Tensor) -> bool:
    """Whether it is a constant, or one that is still in its codes."""
    return x.is_known or (isinstance(x.operation, Dequantize) and all(each.is_known for each in x.inputs))


def quantize_by_range(x: Tensor, least: Tensor, most: Tensor) -> list[Tensor]:
    """Returns uint8 codes that span the range and 0, with their scale and their zero point."""
    least, most = clip(least, most=0), clip(most, 0)
    scale = apply("where", apply("equal", least, most), 1, (most - least) / 255)
    zero_point = cast(apply("round_small", clip(0 - least / scale, 0, 255)), "uint8")
    return [quantize(x, scale, zero_point), scale, zero_point]

"""Arithmetic on shapes. Where sizes come with the call, no library could fold it ahead."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from convsmith.core import graph
from convsmith.core.graph import Node
from convsmith.core.sizes import Dim, NeedsNumberError, bounds, is_open, larger, smaller

from .call import Call

WHOLE_TYPES = ("object", "int64", "int32", "bool")  # the first holds `Size`s
MOST_ELEMENTS = 64


def whole_numbers(values: Any, dtype: str = "int64") -> Node:
    array = np.array(values, object)
    return graph.constant(array if is_open(*array.flat) else array.astype(dtype))


def worked_out(call: Call) -> Node | None:
    """If the node only computes with a few whole numbers."""
    given = [each for each in call.inputs if each]
    if not given or not all(
        each.kind == "constant" and each.dtype in WHOLE_TYPES and each.size <= MOST_ELEMENTS for each in given
    ):
        return None
    values = [each["value"].astype(object) for each in given]
    dtype = "bool" if call.operator == "Equal" else given[-1].dtype.replace("object", "int64")
    if call.operator in _FOLDS and not call.options.get("fmod"):
        return whole_numbers(functools.reduce(np.frompyfunc(_FOLDS[call.operator], 2, 1), values), dtype)
    if call.operator == "Cast" and call.options["to"] in _CASTS:
        return whole_numbers(values[0], _CASTS[call.options["to"]])
    if call.operator == "Concat":
        return whole_numbers(np.concatenate(values, call.axis(0)), dtype)
    if call.operator == "Where":
        return whole_numbers(np.where(given[0]["value"], *values[1:]), dtype)
    return whole_numbers(-values[0], dtype) if call.operator == "Neg" else None


def _truncated(a: Dim, b: Dim) -> Dim:
    return abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1)


def _is_equal(a: Dim, b: Dim) -> bool:
    least, most = bounds(a - b)
    if least <= 0 <= most and least != most:
        raise NeedsNumberError
    return least == 0


_CASTS = {onnx.TensorProto.INT64: "int64", onnx.TensorProto.INT32: "int32"}
_FOLDS: dict[str, Callable[[Dim, Dim], Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _truncated,
    "Mod": operator.mod,
    "Min": smaller,
    "Max": larger,
    "Equal": _is_equal,
}

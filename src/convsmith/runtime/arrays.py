"""Users' arrays, of any kind and in any state, to and from the plain memory that kernels take."""

import ctypes
import math
import sys
from typing import Any

import numpy as np

from convsmith.core.errors import ArgumentError, ArgumentTypeError

CACHE_LINE = 64


def address(array: np.ndarray) -> int:
    try:  # several times quicker than array.ctypes, but only for writable, contiguous, non-empty arrays
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    except (TypeError, ValueError):
        return array.ctypes.data


def empty(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """A new array on a cache-line boundary, where vector accesses are quickest."""
    raw = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -address(raw) % CACHE_LINE)


def as_numpy(name: str, value: Any) -> np.ndarray:
    """A view of `value`'s memory."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise ArgumentTypeError(
            f"{name} is of type {type(value).__name__}; expected a NumPy, PyTorch or other DLPack array"
        )
    try:
        return value.detach().resolve_neg().numpy() if _is_torch(value) else np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} can't be read as an array in CPU memory: {error}") from error


def checked(name: str, value: Any, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    array = as_numpy(name, value)
    if array.dtype != dtype and array.dtype.name != dtype:  # the name also matches the other byte order
        raise ArgumentTypeError(f"{name} holds {array.dtype}; expected {dtype}")
    if array.shape != shape:
        raise ArgumentError(f"{name} has shape {array.shape}; expected {shape}")
    return array


def is_plain(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def plain(array: np.ndarray) -> np.ndarray:
    if is_plain(array):
        return array
    copy = empty(array.shape, array.dtype.name)
    copy[...] = array
    return copy


def checked_out(value: Any, shape: tuple[int, ...], dtype: str, inputs: dict[str, np.ndarray]) -> np.ndarray:
    out = checked("out", value, shape, dtype)
    if not out.flags.writeable:
        raise ArgumentError("out is read-only; expected a writable array")
    if out.size and any(step == 0 and size > 1 for step, size in zip(out.strides, shape, strict=True)):
        raise ArgumentError("out is a broadcast view; expected an array whose elements are distinct")
    for name, array in inputs.items():
        if _overlap(out, array):
            raise ArgumentError(f"out overlaps {name}; expected separate memory")
    return out


def like(model: Any, array: np.ndarray) -> Any:
    """`array`, without a copy, as the same kind of array as `model`."""
    if isinstance(model, np.ndarray):
        return array
    if _is_torch(model):
        return sys.modules["torch"].from_numpy(array)
    if hasattr(model, "__array_namespace__"):
        return model.__array_namespace__().from_dlpack(array)
    home = sys.modules.get(type(model).__module__.partition(".")[0])
    return getattr(home, "from_dlpack", np.asarray)(array)


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    try:
        return np.shares_memory(a, b, max_work=100_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True

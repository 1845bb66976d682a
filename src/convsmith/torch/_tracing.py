"""What PyTorch's tracing says of a graph's values."""

from typing import Any

import torch
from torch import Tensor, fx

from convsmith.core.errors import UnsupportedError
from convsmith.core.sizes import NeedsNumberError

TYPE_NAMES = {getattr(torch, name): name for name in ("float32", "int64", "int32", "bool")}


def value_of(node: fx.Node) -> Any:
    """Returns a fake tensor, a symbolic number, or a sequence of those."""
    return node.meta.get("val")


def memory_order(tensor: Tensor) -> list[int]:
    """Lists the axes from the outermost in. A batch of 1 stays first."""
    strides = [hint(each, 0) for each in tensor.stride()]
    order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
    return [0, *(axis for axis in order if axis)] if order and hint(tensor.shape[0], 0) == 1 else order


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that a network can hold."""
    is_dense = isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided
    return is_dense and value.dtype in TYPE_NAMES and all(hint(size, 0) > 0 for size in value.shape)


def is_float32(value: Any) -> bool:
    return is_plain(value) and value.dtype == torch.float32


def dtype_of(value: Any) -> str:
    if not is_plain(value):
        raise UnsupportedError(f"it is not a tensor of {', '.join(TYPE_NAMES.values())} on the CPU")
    return TYPE_NAMES[value.dtype]


def formula_of(size: Any) -> Any:
    """Returns a symbolic size's SymPy expression, and None for a number."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else None


def hint(size: Any, unknown: int | None = None) -> int:
    """Returns its value in the call that was traced. Unlike `int`, this adds no guard."""
    traced = size.node.hint if isinstance(size, torch.SymInt) else size
    if (traced := unknown if traced is None else traced) is None:
        raise NeedsNumberError
    return int(traced)

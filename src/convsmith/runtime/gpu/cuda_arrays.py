"""PyTorch's and CuPy's device arrays. Work goes to the library's current stream."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

from .cuda import CudaQueue, Pointer
from .queue import DeviceArray, Memory

ALIGNMENT = 16  # of the widest load


class _CudaArray(DeviceArray):
    @property
    def memory(self) -> Memory | None:
        address = self.start[1]
        return Pointer(address, self.value) if self.is_contiguous and address % ALIGNMENT == 0 else None


class TorchArray(_CudaArray):
    def __init__(self, value: Any) -> None:
        stream = sys.modules["torch"].cuda.current_stream(value.device).cuda_stream
        queue = CudaQueue(
            value.device.index, stream, lambda size: _bytes(_torch_empty(value, (size,), "uint8"))
        )
        super().__init__(value.detach().resolve_neg(), str(value.dtype).removeprefix("torch."), queue)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(step * self.dtype.itemsize for step in self.value.stride())

    @property
    def start(self) -> tuple[Hashable, int]:
        return None, self.value.data_ptr()

    def new(self, shape: tuple[int, ...], dtype: str) -> "TorchArray":
        return TorchArray(_torch_empty(self.value, shape, dtype))

    def assign(self, other: Any) -> None:
        self.value.copy_(other.value)

    def transposed(self, axes: Sequence[int]) -> "TorchArray":
        return TorchArray(self.value.permute(*axes))


class CupyArray(_CudaArray):
    def __init__(self, value: Any) -> None:
        with value.device:
            stream = sys.modules["cupy"].cuda.get_current_stream().ptr
        queue = CudaQueue(value.device.id, stream, lambda size: _bytes(_cupy_empty(value, (size,), "uint8")))
        super().__init__(value, value.dtype, queue)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.value.strides)

    @property
    def start(self) -> tuple[Hashable, int]:
        return None, self.value.data.ptr

    def new(self, shape: tuple[int, ...], dtype: str) -> "CupyArray":
        return CupyArray(_cupy_empty(self.value, shape, dtype))

    def assign(self, other: Any) -> None:
        with self.value.device:
            self.value[...] = other.value

    def transposed(self, axes: Sequence[int]) -> "CupyArray":
        return CupyArray(self.value.transpose(*axes))


def _torch_empty(beside: Any, shape: tuple[int, ...], dtype: str) -> Any:
    return beside.new_empty(shape, dtype=getattr(sys.modules["torch"], dtype))


def _cupy_empty(beside: Any, shape: tuple[int, ...], dtype: str) -> Any:
    with beside.device:
        return sys.modules["cupy"].empty(shape, dtype)


def _bytes(array: Any) -> Pointer:
    return Pointer(array.data_ptr() if hasattr(array, "data_ptr") else array.data.ptr, array)

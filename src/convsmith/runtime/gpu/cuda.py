"""CUDA devices and streams, through the driver's C interface, so that running needs no other package."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import DeviceError, SetupError
from .plan import Launch
from .queue import Limits, Memory, Queue

# All devices since sm_75 allow this much; more shared memory would have to be dynamic.
PORTABLE = Limits("no device", 80, 1024, (1024, 1024, 64), 48 << 10)
TIMED_REPEATS = 8  # an event resolves about a microsecond
_MULTIPROCESSORS, _MAJOR, _MINOR = 16, 75, 76  # attributes, from cuda.h
_Handle = ctypes.c_void_p


class Pointer(NamedTuple):
    address: int
    owner: object


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise SetupError(
            "no CUDA driver (libcuda.so.1) was found; running CUDA kernels needs an NVIDIA GPU and its driver"
        ) from error
    if status := driver.cuInit(0):
        raise SetupError(
            f"CUDA did not start ({_error_name(driver, status)}); "
            "check the GPU and its driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
        )
    return driver


def _error_name(driver: ctypes.CDLL, status: int) -> str:
    name = ctypes.c_char_p()
    driver.cuGetErrorName(status, ctypes.byref(name))
    return (name.value or b"status %d" % status).decode()


def _call(function: str, *args: Any) -> None:
    if status := getattr(_driver(), function)(*args):
        name = _error_name(_driver(), status)
        is_too_new = "PTX" in name or "INVALID_IMAGE" in name
        advice = "; the driver may be older than the nvcc that built the kernel" * is_too_new
        raise DeviceError(f"{function.removesuffix('_v2')} failed with {name}{advice}")


def _get(kind: Any, function: str, *args: Any) -> Any:
    """For functions whose first parameter receives the result."""
    result = kind()
    _call(function, ctypes.byref(result), *args)
    return result


def _device(ordinal: int) -> ctypes.c_int:
    return _get(ctypes.c_int, "cuDeviceGet", ordinal)


def _attribute(ordinal: int, attribute: int) -> int:
    return int(_get(ctypes.c_int, "cuDeviceGetAttribute", attribute, _device(ordinal)).value)


@functools.cache
def capability(ordinal: int = 0) -> int:
    """90 for sm_90."""
    return 10 * _attribute(ordinal, _MAJOR) + _attribute(ordinal, _MINOR)


@functools.cache
def limits() -> Limits:
    name = _get(ctypes.c_char * 256, "cuDeviceGetName", 256, _device(0)).value.decode()
    return Limits(name, _attribute(0, _MULTIPROCESSORS), PORTABLE.items, PORTABLE.block, PORTABLE.local_bytes)


@functools.cache
def _primary_context(ordinal: int) -> _Handle:
    """The one that PyTorch and CuPy use too."""
    return _get(_Handle, "cuDevicePrimaryCtxRetain", _device(ordinal))


@contextlib.contextmanager
def _on_device(ordinal: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(ordinal))
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent_v2(ctypes.byref(_Handle()))


class _Owner:
    """Calls the driver's `release` on a handle once nothing refers to it."""

    def __init__(self, ordinal: int, handle: _Handle, release: str) -> None:
        self.handle = handle
        weakref.finalize(self, _release, ordinal, handle, release).atexit = False


def _release(ordinal: int, handle: _Handle, function: str) -> None:
    with contextlib.suppress(DeviceError), _on_device(ordinal):  # after a fault, every call fails
        _call("cuCtxSynchronize")
        _call(function, handle)


class CudaQueue(Queue):
    """`allocator` is the caller's library's, whose memory is ordered by the stream and needs no wait."""

    api = "cuda"

    def __init__(self, ordinal: int = 0, stream: int = 0, allocator: Callable[[int], Pointer] | None = None):
        self.home = self.ordinal = ordinal
        self._stream, self._allocator = _Handle(stream), allocator

    def allocate(self, size: int) -> Memory:
        if self._allocator:
            return self._allocator(max(size, 1))
        with _on_device(self.ordinal):
            handle = _get(_Handle, "cuMemAlloc_v2", ctypes.c_size_t(max(size, 1)))
        return Pointer(handle.value, _Owner(self.ordinal, handle, "cuMemFree_v2"))

    def upload(self, array: np.ndarray) -> Memory:
        memory = self.allocate(array.nbytes)
        self._copy("cuMemcpyHtoDAsync_v2", memory.address, array.ctypes.data, array.nbytes)
        return memory

    def download(self, memory: Memory, array: np.ndarray) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", array.ctypes.data, memory.address, array.nbytes)

    def load(self, code: bytes) -> Any:
        with _on_device(self.ordinal):
            return _Owner(self.ordinal, _get(_Handle, "cuModuleLoadData", code), "cuModuleUnload"), {}

    def launch(self, program: Any, launch: Launch, operands: Sequence[Memory]) -> None:
        (module, functions), count = program, len(launch.arguments)
        values = (_Handle * count)(*(operands[each.operand].address for each in launch.arguments))
        parameters = (_Handle * count)(*(ctypes.addressof(values) + 8 * i for i in range(count)))
        with _on_device(self.ordinal):
            if launch.symbol not in functions:
                name = launch.symbol.encode()
                functions[launch.symbol] = _get(_Handle, "cuModuleGetFunction", module.handle, name)
            sizes = (launch.grid, 1, 1, *launch.block)
            _call("cuLaunchKernel", functions[launch.symbol], *sizes, 0, self._stream, parameters, None)

    def finish(self) -> None:
        with _on_device(self.ordinal):
            _call("cuStreamSynchronize", self._stream)

    def seconds(self, run: Callable[[], None]) -> float:
        with _on_device(self.ordinal), contextlib.ExitStack() as events:
            start, end = (_get(_Handle, "cuEventCreate", 0) for _ in range(2))
            for event in (start, end):
                events.callback(_driver().cuEventDestroy_v2, event)
            _call("cuEventRecord", start, self._stream)
            for _ in range(TIMED_REPEATS):
                run()
            _call("cuEventRecord", end, self._stream)
            _call("cuEventSynchronize", end)
            milliseconds = _get(ctypes.c_float, "cuEventElapsedTime", start, end).value
        return float(milliseconds) / 1e3 / TIMED_REPEATS

    def _copy(self, function: str, to: int, source: int, size: int) -> None:
        if size:
            with _on_device(self.ordinal):
                _call(function, _Handle(to), _Handle(source), ctypes.c_size_t(size), self._stream)
            self.finish()

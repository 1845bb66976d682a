"""CUDA devices and streams."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from . import cuda_driver as driver
from .cuda_driver import Handle, Owner, beside_capture, call, get, on_device
from .plan import Launch
from .queue import NO_DEVICE, Limits, Memory, Queue

# Of a common large GPU of each generation: T4, A100, A40, Orin, RTX 4090, H100, B200, RTX 5090.
USUAL_MULTIPROCESSORS = {75: 40, 80: 108, 86: 84, 87: 16, 89: 128, 90: 132, 100: 148, 120: 170}
LEAST_REPLAYED = 16  # calls in a timed graph; an event resolves about a microsecond
MOST_FILLED_WORDS = 2
_NON_BLOCKING = 1


class Pointer(NamedTuple):
    address: int
    owner: object


def typical_limits(sm: int) -> Limits:
    """All devices since sm_75 allow this much; more shared memory would have to be dynamic."""
    units = USUAL_MULTIPROCESSORS[max(known for known in USUAL_MULTIPROCESSORS if known <= sm)]
    return Limits(NO_DEVICE, units, 1024, (1024, 1024, 64), 48 << 10)


def limits(ordinal: int) -> Limits:
    units = driver.attribute(ordinal, driver.MULTIPROCESSORS)
    return replace(typical_limits(75), name=driver.device_name(ordinal), units=units)


class CudaQueue(Queue):
    """`allocator` is the caller's library's, whose memory is ordered by the stream and needs no wait."""

    api = "cuda"

    def __init__(self, ordinal: int, stream: int = 0, allocator: Callable[[int], Pointer] | None = None):
        self.home = self.ordinal = ordinal
        self._stream, self._allocator = Handle(stream), allocator

    def aside(self) -> "CudaQueue":
        return _PrivateQueue(self.ordinal)

    def allocate(self, size: int) -> Memory:
        if self._allocator:
            return self._allocator(max(size, 1))
        with beside_capture(self.ordinal):
            handle = get(Handle, "cuMemAlloc_v2", ctypes.c_size_t(max(size, 1)))
        return Pointer(handle.value, Owner(self.ordinal, handle, "cuMemFree_v2"))

    def upload(self, array: np.ndarray) -> Memory:
        """Zeros, and a gradient's factors, are filled in by the stream itself, which needs no wait."""
        memory, data = self.allocate(array.nbytes), array.reshape(-1).view("uint8")
        if array.ndim == 1 and data.size and not data.any():
            self._fill("cuMemsetD8Async", memory.address, 0, data.size)
        elif data.size in range(4, 4 * MOST_FILLED_WORDS + 1, 4):
            for number, word in enumerate(data.view("uint32")):
                self._fill("cuMemsetD32Async", memory.address + 4 * number, int(word), 1)
        else:
            self._copy("cuMemcpyHtoDAsync_v2", memory.address, array.ctypes.data, array.nbytes)
        return memory

    def download(self, memory: Memory, array: np.ndarray) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", array.ctypes.data, memory.address, array.nbytes)

    def load(self, code: bytes) -> Any:
        with beside_capture(self.ordinal):
            return Owner(self.ordinal, get(Handle, "cuModuleLoadData", code), "cuModuleUnload"), {}

    def launch(self, program: Any, launch: Launch, operands: Sequence[Memory]) -> None:
        (module, functions), count = program, len(launch.arguments)
        values = (Handle * count)(*(operands[each.operand].address for each in launch.arguments))
        parameters = (Handle * count)(*(ctypes.addressof(values) + 8 * i for i in range(count)))
        if launch.symbol not in functions:
            with beside_capture(self.ordinal):
                name = launch.symbol.encode()
                functions[launch.symbol] = get(Handle, "cuModuleGetFunction", module.handle, name)
        with on_device(self.ordinal):
            sizes = (launch.grid, 1, 1, *launch.block)
            call("cuLaunchKernel", functions[launch.symbol], *sizes, 0, self._stream, parameters, None)

    def finish(self) -> None:
        with beside_capture(self.ordinal):
            call("cuStreamSynchronize", self._stream)

    def tidy(self) -> None:
        driver.release_dropped()

    @property
    def cache_bytes(self) -> int:
        return driver.attribute(self.ordinal, driver.L2_BYTES)

    def stopwatch(self, calls: Sequence[Callable[[], None]]) -> Callable[[], float]:
        """Replays a graph, since a launch from Python takes longer than a fast GPU does for the kernel."""
        replayed = list(calls) * -(-LEAST_REPLAYED // len(calls))
        with on_device(self.ordinal):
            graph = self._captured(replayed)
            start, end = (
                Owner(self.ordinal, get(Handle, "cuEventCreate", 0), "cuEventDestroy_v2") for _ in range(2)
            )

        def timed() -> float:
            with on_device(self.ordinal):
                call("cuEventRecord", start.handle, self._stream)
                call("cuGraphLaunch", graph.handle, self._stream)
                call("cuEventRecord", end.handle, self._stream)
                call("cuEventSynchronize", end.handle)
                milliseconds = get(ctypes.c_float, "cuEventElapsedTime", start.handle, end.handle).value
            return float(milliseconds) / 1e3 / len(replayed)

        return timed

    def _captured(self, calls: Sequence[Callable[[], None]]) -> Owner:
        graph = Handle()
        call("cuStreamBeginCapture_v2", self._stream, driver.RELAXED_CAPTURE)
        try:
            for each in calls:
                each()
        finally:
            call("cuStreamEndCapture", self._stream, ctypes.byref(graph))
        try:
            ready = get(Handle, "cuGraphInstantiateWithFlags", graph, ctypes.c_ulonglong(0))
        finally:
            driver.library().cuGraphDestroy(graph)
        return Owner(self.ordinal, ready, "cuGraphExecDestroy")

    def _fill(self, function: str, to: int, value: int, count: int) -> None:
        with on_device(self.ordinal):
            call(function, Handle(to), ctypes.c_uint(value), ctypes.c_size_t(count), self._stream)

    def _copy(self, function: str, to: int, source: int, size: int) -> None:
        if size:
            with beside_capture(self.ordinal):
                call(function, Handle(to), Handle(source), ctypes.c_size_t(size), self._stream)
            self.finish()


class _PrivateQueue(CudaQueue):
    def __init__(self, ordinal: int) -> None:
        with beside_capture(ordinal):
            stream = get(Handle, "cuStreamCreate", _NON_BLOCKING)
        super().__init__(ordinal, stream.value)
        self._owner = Owner(ordinal, stream, "cuStreamDestroy_v2")

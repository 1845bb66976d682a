"""Steps to a program: builds what the cache lacks, on all cores, and settles where every operand lies."""

import contextlib
import dataclasses
import hashlib
import operator
import queue
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from convsmith.compiler import steps as step_cache
from convsmith.compiler.cache import StepCode
from convsmith.compiler.eviction import note_use
from convsmith.compiler.request import Request
from convsmith.compiler.steps import StepRequest
from convsmith.compiler.worker import Worker
from convsmith.core.cpus import usable_cpus
from convsmith.core.errors import Error
from convsmith.core.operations import Conv
from convsmith.core.sizes import typical_shape
from convsmith.runtime import arrays, program
from convsmith.runtime.program import ARENA, FIRST_PORT, PACKED, VALUES, WEIGHTS, Call, Program

from .memory import aligned, arena_bytes, plan_arena
from .sizing import Calculator
from .steps import Step
from .views import Buffer, View

MOST_BUILDERS, BUILDS_A_WORKER = 8, 8  # a worker takes about that many builds' time to start
BUILD_TIMEOUT = 600.0


class Weights:
    """All constants in one block of memory, each once. Programs for several targets can share it."""

    def __init__(self) -> None:
        self.bytes, self._arrays = 0, list[np.ndarray]()
        self._by_content: dict[bytes, int] = {}
        self._by_identity: dict[int, tuple[np.ndarray, int]] = {}

    def offset_of(self, array: np.ndarray) -> int:
        if id(array) not in self._by_identity:
            flat = np.ascontiguousarray(array).reshape(-1).view("uint8")
            offset = self._by_content.setdefault(hashlib.sha256(flat.data).digest(), self.bytes)
            if offset == self.bytes:
                self._arrays.append(flat)
                self.bytes += aligned(flat.size)
            self._by_identity[id(array)] = array, offset
        return self._by_identity[id(array)][1]

    def block(self) -> np.ndarray:
        """Never empty, since an empty file can't be mapped."""
        whole, start = arrays.empty((self.bytes + aligned(1),), "uint8"), 0
        whole.fill(0)
        for array in self._arrays:
            whole[start : start + array.size] = array
            start += aligned(array.size)
        return whole


def progress(text: str, total: int, items: Iterable[Any] | None = None) -> Any:
    """It shows only after a second."""
    layout, interval = f"convsmith: {text} |{{bar}}| {{elapsed}}", 0.2 if sys.stderr.isatty() else 5
    return tqdm(items, total=total, delay=1, leave=False, bar_format=layout, mininterval=interval)


class Builders(contextlib.AbstractContextManager["Builders"]):
    """Builds what the cache lacks: a few steps in this process, and more on workers, which stay for later."""

    def __init__(self) -> None:
        self.count = min(usable_cpus(), MOST_BUILDERS)
        self._workers = [Worker() for _ in range(self.count)]
        self._threads = ThreadPoolExecutor(self.count)  # a worker ends with the thread that began it

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def codes(self, requests: Iterable[StepRequest]) -> dict[StepRequest, StepCode]:
        found = {request: step_cache.find(request) for request in dict.fromkeys(requests)}
        missing = [request for request, code in found.items() if code is None]
        count = min(self.count, len(missing) // BUILDS_A_WORKER)
        built = self.each(missing, count) if count > 1 else map(step_cache.build, missing)
        shown = progress("building {n}/{total} kernels", len(missing), built)
        for request, code in zip(missing, shown, strict=True):
            if isinstance(code, Error) and not (isinstance(request, Request) and request.records):
                raise code
            found[request] = step_cache.build(request) if isinstance(code, Error) else code  # passes it over
        codes = {request: code for request, code in found.items() if code}
        for code in codes.values():  # workers built some
            note_use(code.folder)
        return codes

    def each(self, requests: Sequence[StepRequest], count: int = MOST_BUILDERS) -> Iterator[StepCode | Error]:
        idle = queue.SimpleQueue[Worker]()
        for worker in self._workers[:count]:
            idle.put(worker)

        def build(request: StepRequest) -> StepCode | Error:
            worker = idle.get()
            try:
                code: StepCode = worker.call("convsmith.compiler.steps:build", request, timeout=BUILD_TIMEOUT)
                return code
            except Error as error:
                return error
            finally:
                idle.put(worker)

        return self._threads.map(build, requests)


def assemble(
    outline: Program,
    steps: Sequence[Step],
    code_of: Callable[[Step], tuple[StepRequest, StepCode]],
    weights: Weights,
    calculator: Calculator | None,
) -> Program:
    """`outline` has all but the steps and their memory."""
    offsets, packed, done = plan_arena(steps), 0, []
    places = calculator.arena(steps, offsets) if calculator else offsets
    starts: dict[object, int] = {}  # steps that pack the same weights alike share them
    for step in steps:
        (request, code), pack = code_of(step), None
        operands = [_reference(view, places, weights, calculator) for view in step.operands]
        if step.constants:
            given = [(WEIGHTS, weights.offset_of(each)) for each in step.constants]
            start = starts.setdefault((code.folder, *given), packed)
            operands.insert(1, (PACKED, calculator.of(start) if calculator else start))
            if start == packed:
                pack = Call(code.entries["pack"], [*given, (PACKED, start)])
                packed += aligned(code.packed_bytes)
        done.append(
            program.Step(
                code=code.folder.name,
                run=Call(code.entries["run"], operands),
                pack=pack,
                keys=[request.key, *step.chains] if isinstance(step.operation, Conv) else [],
                algorithm=code.algorithm,
                config=code.config,
                shape=typical_shape(step.operands[-1].shape),
                origins=[list(origin) for origin in step.origins],
            )
        )
    return dataclasses.replace(
        outline,
        steps=done,
        arena_bytes=arena_bytes(offsets),
        packed_bytes=packed,
        weight_bytes=weights.bytes,
        sizing=calculator.finished() if calculator else None,
    )


def _reference(
    view: View, offsets: Mapping[Buffer, int], weights: Weights, calculator: Calculator | None
) -> tuple[int, int]:
    buffer, byte = view.buffer, view.first_byte
    of, add = (calculator.of, calculator.sum) if calculator else (int, operator.add)
    if buffer.size is not None:
        return VALUES, of(buffer.size)
    if buffer.port is not None:
        return FIRST_PORT + buffer.port, of(byte)
    if buffer.data is not None:
        return WEIGHTS, of(weights.offset_of(buffer.data) + byte)
    return ARENA, add(offsets[buffer], of(byte))

"""Steps to a program: builds what the cache lacks, on all cores, and settles where every operand lies."""

import contextlib
import dataclasses
import hashlib
import queue
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from convsmith.compiler import steps as step_cache
from convsmith.compiler.cache import StepCode
from convsmith.compiler.steps import StepRequest
from convsmith.compiler.worker import Worker
from convsmith.core.cpus import usable_cpus
from convsmith.core.operations import Conv
from convsmith.runtime import program
from convsmith.runtime.program import ARENA, FIRST_PORT, PACKED, WEIGHTS, Call, Program

from .memory import aligned, arena_bytes, plan_arena
from .steps import Step
from .views import View

MOST_BUILDERS, BUILDS_A_WORKER = 8, 8  # a worker takes about that many builds' time to start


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

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            for array in self._arrays:
                file.write(array.data)
                file.write(bytes(-array.size % aligned(1)))
            file.write(bytes(aligned(1)))  # so that no file is empty


def build_all(requests: Iterable[StepRequest]) -> dict[StepRequest, StepCode]:
    found = {request: step_cache.find(request) for request in dict.fromkeys(requests)}
    missing = [request for request, code in found.items() if code is None]
    count = min(usable_cpus(), MOST_BUILDERS, len(missing) // BUILDS_A_WORKER)
    with contextlib.ExitStack() as stack:
        layout = "convsmith: building {n}/{total} kernels |{bar}| {elapsed}"
        interval = 0.2 if sys.stderr.isatty() else 10
        bar = stack.enter_context(
            tqdm(total=len(missing), delay=1, leave=False, bar_format=layout, mininterval=interval)
        )
        built = _on_workers(missing, count, stack) if count > 1 else map(step_cache.build, missing)
        for request, code in zip(missing, built, strict=True):
            found[request] = code
            bar.update()
    return {request: code for request, code in found.items() if code}


def _on_workers(
    requests: Sequence[StepRequest], count: int, stack: contextlib.ExitStack
) -> Iterable[StepCode]:
    idle = queue.SimpleQueue[Worker]()
    threads = ThreadPoolExecutor(count)
    stack.callback(threads.shutdown, cancel_futures=True)
    for _ in range(count):
        idle.put(stack.enter_context(Worker()))

    def build(request: StepRequest) -> StepCode:
        worker = idle.get()
        try:
            code: StepCode = worker.call("convsmith.compiler.steps:build", request)
            return code
        finally:
            idle.put(worker)

    return threads.map(build, requests)


def assemble(
    outline: Program,
    steps: Sequence[Step],
    code_of: Callable[[Step], tuple[StepRequest, StepCode]],
    weights: Weights,
) -> Program:
    """`outline` has all but the steps and their memory."""
    offsets, packed, done = plan_arena(steps), 0, []
    for step in steps:
        (request, code), pack = code_of(step), None
        operands = [_reference(view, offsets, weights) for view in step.operands]
        if step.constants:
            operands.insert(1, (PACKED, packed))
            given = [(WEIGHTS, weights.offset_of(each)) for each in step.constants]
            pack, packed = (
                Call(code.entries["pack"], [*given, operands[1]]),
                packed + aligned(code.packed_bytes),
            )
        done.append(
            program.Step(
                code=code.folder.name,
                run=Call(code.entries["run"], operands),
                pack=pack,
                key=request.key if isinstance(step.operation, Conv) else "",
                algorithm=code.algorithm,
                config=code.config,
                shape=step.operands[-1].shape,
                origins=[list(origin) for origin in step.origins],
            )
        )
    return dataclasses.replace(outline, steps=done, arena_bytes=arena_bytes(offsets), packed_bytes=packed)


def _reference(view: View, offsets: Mapping[object, int], weights: Weights) -> tuple[int, int]:
    buffer = view.buffer
    if buffer.port is not None:
        return FIRST_PORT + buffer.port, view.first_byte
    if buffer.data is not None:
        return WEIGHTS, weights.offset_of(buffer.data) + view.first_byte
    return ARENA, offsets[buffer] + view.first_byte

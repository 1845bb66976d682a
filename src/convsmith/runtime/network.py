"""What users call: a `Network`."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import ArgumentError, ArgumentTypeError
from ..core.text import duration, table
from . import arrays, threads
from .executable import Executable
from .program import Port, Program

PROFILE_SECONDS, LEAST_RUNS = 0.3, 3


class Network:
    """A whole model, built for one target. Get one from `compile_network`, or from `load(folder).network`."""

    def __init__(self, program: Program, load: Callable[[], Executable], recipe: Any = None) -> None:
        self._program, self._load, self._recipe = program, load, recipe  # a recipe can plan it again

    @property
    def inputs(self) -> dict[str, Port]:
        """By name, in the model's order. Each has a `name`, a `shape` and a `dtype`."""
        return {port.name: port for port in self._program.inputs}

    @property
    def outputs(self) -> dict[str, Port]:
        return {port.name: port for port in self._program.outputs}

    @property
    def target(self) -> str:
        return self._program.target.name

    @property
    def workspace_bytes(self) -> int:
        """Temporary memory of a call at the typical size and the current thread count, for any batch."""
        shared, each = self._program.scratch_bytes("run")
        return self._program.arena_bytes + shared + threads.count * each

    def __repr__(self) -> str:
        return f"<Network of {len(self._program.steps)} steps on {self.target}: {', '.join(self.inputs)}>"

    def __call__(self, /, *positional: Any, **named: Any) -> list[Any]:
        """The outputs, in the model's order and layouts, as arrays of the first input's kind."""
        program, given = self._program, self._in_order(positional, named)
        views = [arrays.view(port.name, value) for port, value in zip(program.inputs, given, strict=True)]
        batched = (view.shape[:1] for port, view in zip(program.inputs, views, strict=True) if port.has_batch)
        batch = next(iter(next(batched, ())), program.batch) if program.batch else 1
        inputs = [self._checked(port, view, batch) for port, view in zip(program.inputs, views, strict=True)]
        shapes = self._executable.output_shapes([each.shape for each in inputs])
        sized = (port._replace(shape=shape) for port, shape in zip(program.outputs, shapes, strict=True))
        outputs = [arrays.empty(self._shape(port, batch), port.dtype) for port in sized]
        self._executable.run([*inputs, *outputs], batch)
        return [arrays.like(given[0], each) for each in outputs] if given else outputs

    def summary(self) -> str:
        """Each step, what was fused into it, and, if it runs here, its share of the time."""
        program, rows = self._program, self._profile()
        cells = [
            (
                i,
                row["algorithm"],
                "x".join(map(str, row["shape"])),
                *_timed(row),
                row["operators"],
                row["node"],
            )
            for i, row in enumerate(rows)
        ]
        total = f" in {duration(sum(row['seconds'] for row in rows))}" if rows and rows[0]["seconds"] else ""
        memory = (
            f"{program.arena_bytes / 1e6:.1f} MB of arena, {program.packed_bytes / 1e6:.1f} MB of weights"
        )
        header = (">step", "kernel", "result", ">time", ">share", "does", "node")
        return f"{table(header, cells)}\n{len(rows)} steps on {self.target}{total}; {memory}"

    def _profile(self) -> list[dict[str, Any]]:
        steps = self._program.steps
        seconds = np.zeros(len(steps)) if self._program.target.missing() else step_seconds(self._executable)
        return [
            {
                "algorithm": step.algorithm,
                "config": step.config,
                "shape": step.shape,
                "operators": _operators([operator for operator, _ in step.origins]),
                "node": next((name for kind, name in step.origins if "Conv" in kind), step.origins[0][1]),
                "nodes": [name for _, name in step.origins],
                "seconds": float(taken),
                "share": float(taken / (seconds.sum() or 1)),
            }
            for step, taken in zip(steps, seconds, strict=True)
        ]

    @functools.cached_property
    def _executable(self) -> Executable:
        self._program.target.require_runnable()
        return self._load()

    def _in_order(self, positional: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        names = list(self.inputs)
        if len(positional) > len(names):
            raise ArgumentError(f"{len(positional)} inputs were given; the network's are {', '.join(names)}")
        rest = names[len(positional) :]
        for name in named.keys() - rest:
            fault = "is given twice" if name in names else "is not an input"
            raise ArgumentError(f"{name!r} {fault}; the network's inputs are {', '.join(names)}")
        if missing := [name for name in rest if name not in named]:
            raise ArgumentError(f"the input {missing[0]!r} is missing")
        return [*positional, *(named[name] for name in rest)]

    def _shape(self, port: Port, batch: int) -> tuple[int, ...]:
        return (
            (port.shape[0] // self._program.batch * batch, *port.shape[1:]) if port.has_batch else port.shape
        )

    def _checked(self, port: Port, view: arrays.Array, batch: int) -> np.ndarray:
        if not isinstance(view, np.ndarray):
            raise ArgumentTypeError(f"{port.name} is on a GPU; expected an array in CPU memory")
        expected = self._shape(port, batch)
        if self._program.sizing and view.ndim == len(expected):  # it checks the other axes
            expected = (*expected[:1], *view.shape[1:])
        if view.shape != expected:
            rule = "or another batch, the same for all inputs" if port.has_batch else "for which it was built"
            raise ArgumentError(f"{port.name} has shape {view.shape}; expected {port.shape}, {rule}")
        return np.asarray(arrays.plain(arrays.checked(port.name, view, view.shape, port.dtype)))


def made_up_inputs(
    program: Program, shapes: Mapping[str, Sequence[int]] | None = None
) -> dict[str, np.ndarray]:
    """Random ones. Integers wider than a byte are 0 or 1, as indices and masks can be."""
    rng, inputs = np.random.default_rng(0), {}
    for port in program.inputs:
        kind = np.dtype(port.dtype)
        low, high = (np.iinfo(kind).min, np.iinfo(kind).max) if port.dtype in ("uint8", "int8") else (0, 1)
        shape = (shapes or {}).get(port.name, port.shape)
        values = rng.standard_normal(shape) if kind.kind == "f" else rng.integers(low, high + 1, shape)
        inputs[port.name] = np.array(values, kind)
    return inputs


def made_up_ports(program: Program) -> list[np.ndarray]:
    return [*made_up_inputs(program).values(), *(arrays.empty(p.shape, p.dtype) for p in program.outputs)]


def step_seconds(executable: Executable) -> np.ndarray:
    """The median of several whole runs, so that each step finds the caches as it would."""
    ports, runs, end = (
        made_up_ports(executable.program),
        list[np.ndarray](),
        time.perf_counter() + PROFILE_SECONDS,
    )
    while len(runs) < LEAST_RUNS or time.perf_counter() < end:
        runs.append(np.zeros(len(executable.program.steps), "int64"))
        executable.run(ports, executable.program.batch or 1, runs[-1])
    return np.asarray(np.median(runs, axis=0) / 1e9)


def _timed(row: dict[str, Any]) -> tuple[str, str]:
    return (duration(row["seconds"]), f"{row['share']:.1%}") if row["seconds"] else ("", "")


def _operators(operators: list[str]) -> str:
    return ", ".join(name if count == 1 else f"{count} {name}" for name, count in Counter(operators).items())

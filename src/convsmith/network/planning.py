"""A model's graph, made ready once, and the programs that come of it for a machine and some choices."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from convsmith.compiler import records
from convsmith.compiler.installation import import_tvm
from convsmith.compiler.kernels import warn_of_last_resort
from convsmith.compiler.records import Record
from convsmith.compiler.request import Request
from convsmith.compiler.steps import Plain, StepRequest
from convsmith.core.errors import Error, UnsupportedError
from convsmith.core.graph import Graph
from convsmith.core.hardware import LAST_CACHE_SHARE, Machine
from convsmith.core.operations import Conv
from convsmith.core.sizes import Unknowns, typical_shape
from convsmith.runtime.program import Port, Program

from . import batches
from .building import Builders, Weights, assemble
from .layouts import lay_out
from .passes import optimized
from .passes.bands import ALGORITHM, Chain, find_chains, in_bands
from .sizing import Calculator
from .steps import Step


class Reading(NamedTuple):
    name: str
    graph: Graph
    refusals: list[str]
    symbolic: list[str]  # the inputs whose first axis the model leaves open
    files: list[Path]  # that hold weights
    unknowns: Unknowns | None = None  # if it is for any size
    has_halves: bool = False


Read = Callable[[int], Reading]  # its argument multiplies those first axes


@dataclass(frozen=True)
class Choices:
    """What decides each convolution's kernel, and each chain's bands."""

    machine: Machine
    records: Path | None = None
    fast_math: bool = True
    winners: Mapping[str, Record] = field(default_factory=dict)  # by key; they come before the records

    def leaders(self, key: str) -> tuple[Record, ...]:
        if key in self.winners and self.winners[key].target == self.machine.target.name:
            return (self.winners[key],)
        return records.best(self.records, key, self.machine)[:1]

    def bands(self, chain: Chain) -> int:
        tuned = (r.config.get("bands") for r in self.leaders(chain.key) if r.algorithm == ALGORITHM)
        return next(
            (n for n in tuned if type(n) is int and 0 < n <= chain.rows), chain.usual_bands(self.machine)
        )

    def request(self, step: Step) -> StepRequest:
        if not isinstance(step.operation, Conv):
            return Plain(step.operation, self.machine)
        plain = Request(
            step.operation.problem, self.machine, fast_math=self.fast_math, fusion=step.operation.fusion
        )
        return plain.with_records(self.leaders(plain.key))


class Planner:
    """Refuses what can't run before anything is built."""

    def __init__(self, read: Read) -> None:
        self._read, self.reading = read, read(1)
        graph, refusals = self.reading.graph, self.reading.refusals
        self.foreign = [node for node in graph.nodes if node.kind == "foreign"]
        if self.foreign:
            import_tvm()
            from .foreign import defined_by_tvm

            graph, more = defined_by_tvm(graph)
            refusals = list(dict.fromkeys([*refusals, *more]))
        if refusals:
            count = "a node" if len(refusals) == 1 else f"{len(refusals)} nodes"
            raise UnsupportedError(
                f"{self.reading.name} has {count} that convsmith can't run: {'; '.join(refusals)}"
            )
        self._graph = optimized(graph)
        weights = sum(node["weights"]["value"].nbytes for node in self._graph.nodes if node.kind == "conv")
        self._has_cold_weights = weights > LAST_CACHE_SHARE
        self.chains, self._steps = find_chains(self._graph), dict[tuple[int, ...], list[Step]]()

    def steps(self, choices: Choices) -> list[Step]:
        counts = tuple(choices.bands(chain) for chain in self.chains)
        if counts not in self._steps:
            graph = in_bands(self._graph, dict(zip(self.chains, counts, strict=True)))
            self._steps[counts] = lay_out(graph, self._has_cold_weights)
        return self._steps[counts]

    def program(self, choices: Choices, weights: Weights, builders: Builders) -> Program:
        steps, (batch, batched), unknowns = self.steps(choices), self._batch, self.reading.unknowns
        calculator = Calculator(self._graph, unknowns, batched) if unknowns else None
        requests = {id(step): choices.request(step) for step in steps}
        codes = builders.codes(requests.values())
        for request, code in codes.items():
            if isinstance(request, Request):
                warn_of_last_resort(request, code.algorithm)
        inputs = [
            Port(n["name"], typical_shape(n.shape), n.dtype, n["name"] in batched) for n in self._graph.inputs
        ]
        outputs = [
            Port(name, typical_shape(n.shape), n.dtype, bool(batch))
            for name, n in self._graph.outputs.items()
        ]
        outline = Program(choices.machine.target, inputs, outputs, batch)
        return assemble(
            outline, steps, lambda step: (requests[id(step)], codes[requests[id(step)]]), weights, calculator
        )

    @functools.cached_property
    def _batch(self) -> tuple[int, list[str]]:
        """The images that one run takes and the inputs that hold them; or none, if no other batch can run."""
        graph, symbolic = self.reading.graph, self.reading.symbolic
        leading = {node["name"]: node.shape[0] for node in graph.inputs if node.shape}
        batch = next((leading[name] for name in symbolic or leading), 0)
        batched = symbolic or [name for name, size in leading.items() if size == batch]
        if not batch or any(leading[name] != batch for name in batched):
            return 0, []
        if symbolic:  # in a batch of one, an axis of images looks like any other of size 1
            try:
                doubled = self._read(2)
            except Error:
                return 0, []
            is_apart = not doubled.refusals and batches.keeps_images_apart(doubled.graph, batched, 2 * batch)
            is_apart = is_apart and batches.computes_alike(graph, doubled.graph)
        elif batch == 1:  # the model says nothing of more, so each is run as that one
            is_apart = all(node.shape[:1] == (1,) for node in graph.outputs.values())
        else:
            is_apart = batches.keeps_images_apart(graph, batched, batch)
        return (batch, batched) if is_apart else (0, [])

"""Loop nests to launch plans and source. Each phase of a nest is one launch."""

import numpy as np

from convsmith.runtime.gpu.plan import Argument, Launch, Plan
from convsmith.runtime.gpu.target import GpuTarget

from .. import hints
from ..nest import Memory, Nest, Statement
from .accesses import buffer_count, group_memories, loops_in, memories_of
from .cuda import Cuda
from .dialect import Dialect
from .opencl import Opencl
from .scope import Scope
from .statements import Statements
from .writer import THREAD_DEPTHS, Writer, variable_name

FIRST_ASYNCHRONOUS_SM = 80


def plan(symbol: str, nest: Nest) -> Plan:
    assert not nest.thread_bytes, "a GPU has no workspace for each thread"
    return Plan(tuple(kernel.launch for kernel in _kernels(symbol, nest)), nest.shared_bytes)


def source(nests: dict[str, Nest], target: GpuTarget) -> str:
    kind = Cuda if target.api == "cuda" else Opencl
    kernels = [kernel for symbol, nest in nests.items() for kernel in _kernels(symbol, nest)]
    asynchronous = target.sm >= FIRST_ASYNCHRONOUS_SM
    return "\n".join(
        [kind.prelude, *(kernel.source(kind(Writer(kernel.written)), asynchronous) for kernel in kernels)]
    )


def _kernels(symbol: str, nest: Nest) -> list["_Kernel"]:
    return [_Kernel(f"{symbol}_{number}", root, nest.memories) for number, root in enumerate(nest.phases)]


class _Kernel:
    def __init__(self, symbol: str, root: Statement, memories: dict[str, Memory]) -> None:
        self.root, self.memories, loops = root, memories, list(loops_in(root))
        self.hints = {key: value for loop in loops for key, value in loop.hints.items()}
        bound = {
            (loop.hints[hints.THREAD], loop.extent.constant) for loop in loops if hints.THREAD in loop.hints
        }
        assert len(dict(bound)) == len(bound), "loops bound to one axis differ in extent"
        self.extents = dict.fromkeys(THREAD_DEPTHS, 1) | dict(bound)
        reads, writes = memories_of(root)
        reads |= {memories[self.hints[hints.TRIPS]]} if hints.TRIPS in self.hints else set()
        self.written = {memory.name for memory in writes}
        copies = {
            tile: buffer_count(loop)
            for loop in loops
            if buffer_count(loop) > 1
            for tile in group_memories(loop)[1]
        }
        self.declared = [
            m._replace(size=m.size * copies.get(m, 1))
            for m in sorted(reads | writes, key=lambda memory: memory.name)
        ]
        # One memory stands for each parameter: a written one, if there is any.
        by_use = sorted(self.declared, key=lambda m: m.name in self.written)
        by_operand = {m.operand: m for m in by_use if m.operand is not None}
        self.operands = [by_operand[number] for number in sorted(by_operand)]
        self.launch = Launch(
            symbol,
            self.extents["blockIdx.x"],
            tuple(self.extents[f"threadIdx.{axis}"] for axis in "xyz"),
            sum(m.size * np.dtype(m.dtype).itemsize for m in self.declared if m.scope == "shared"),
            tuple(self._argument(number, by_operand[number]) for number in sorted(by_operand)),
        )

    def _argument(self, number: int, memory: Memory) -> Argument:
        is_image = memory.name == self.hints.get(hints.IMAGE)
        return Argument(number, memory.dtype, memory.size // 4) if is_image else Argument(number)

    def source(self, dialect: Dialect, asynchronous: bool) -> str:
        dialect.image = self.hints.get(hints.IMAGE)
        if constant := self.hints.get(hints.CONSTANT):
            dialect.constant = self.memories[constant].operand
        dialect.resident_groups = self.hints.get(hints.RESIDENT_GROUPS, 0)
        dialect.whole_vectors = dict(
            pair for loop in loops_in(self.root) for pair in loop.hints_on_tensors(hints.WHOLE_VECTORS)
        )
        Statements(dialect, self.memories, asynchronous).sequence([self.root], Scope())
        declarations = [dialect.declare(memory, memory.name in self.written) for memory in self.declared]
        declarations += [
            f"const int {variable_name(depth)} = {dialect.thread_indices[axis]};"
            for axis, depth in THREAD_DEPTHS.items()
            if self.extents[axis] > 1
        ]
        head = dialect.head(self.launch, self.operands, self.written)
        return "\n".join([f"{head} {{", *(f"    {d}" for d in declarations if d), *dialect.out.lines, "}\n"])

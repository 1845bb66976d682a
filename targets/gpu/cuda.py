"""CUDA C++. Arithmetic is scalar, as the hardware's is; only accesses to memory are vectors."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from convsmith.core.index import Index
from convsmith.runtime.gpu.plan import Launch

from ..nest import Memory
from .dialect import Dialect, Value, is_aligned, parameter, prelude_text
from .writer import THREAD_DEPTHS

WIDEST_ACCESS = 16  # bytes

_WORDS = {2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}


class Cuda(Dialect):
    prelude, has_vector_types = prelude_text("prelude.cu"), False
    types: ClassVar = {
        "float32": "float",
        "float16": "__half",
        "bfloat16": "Bfloat",
        "int32": "int",
        "int16": "short",
        "int8": "signed char",
        "uint8": "unsigned char",
        "bool": "bool",
    }
    thread_indices: ClassVar = {axis: axis for axis in THREAD_DEPTHS}

    def reinterpret(self, text: str, dtype: str) -> str:
        return f"__float_as_int({text})" if dtype == "int32" else f"__int_as_float({text})"

    def can_move(self, memory: Memory, offset: Index, lanes: int) -> bool:
        return memory.scope != "local" and is_aligned(offset, self._word(memory, lanes)[1])

    def load(self, memory: Memory, offset: Index, lanes: int, guard: str) -> Value:
        if memory.scope == "local":
            return Value(memory.dtype, (self.out.element(memory, offset),))
        (word, each), kind, parts = self._word(memory, lanes), self.type(memory.dtype), []
        for first in range(0, lanes, each):
            text = f"load<{word}>(&{self.out.element(memory, offset.shifted(first))})"
            name = self.out.loaded(word, f"{guard} ? {text} : zero<{word}>()" if guard else text, memory)
            parts += [f"lane<{kind}>({name}, {i})" for i in range(each)] if each > 1 else [name]
        return Value(memory.dtype, tuple(parts))

    def store(self, memory: Memory, offset: Index, lanes: int, value: Value) -> str:
        parts, (word, each) = self.lanes_of(value, lanes), self._word(memory, lanes)
        if memory.scope == "local":
            return f"{self.out.element(memory, offset)} = {parts[0]};"
        stores = []
        for first in range(0, lanes, each):
            text = ", ".join(parts[first : first + each])
            whole = f"joined<{word}, {self.type(memory.dtype)}>({text})" if each > 1 else text
            stores.append(f"store<{word}>(&{self.out.element(memory, offset.shifted(first))}, {whole});")
        return "\n".join(stores)

    def atomic_add(self, memory: Memory, offset: Index, text: str) -> str:
        return f"atomicAdd(&{self.out.element(memory, offset)}, {text});"

    def barrier(self) -> str:
        return "__syncthreads();"

    def head(self, launch: Launch, operands: Sequence[Memory], written: set[str]) -> str:
        parameters = [
            f"{'const ' * (each.name not in written)}void *__restrict__ {parameter(each)}"
            for each in operands
        ]
        resident = f", {self.resident_groups}" * bool(self.resident_groups)
        bounds = f"__launch_bounds__({np.prod(launch.block)}{resident})"
        return f'extern "C" __global__ void {bounds}\n{launch.symbol}({", ".join(parameters)})'

    def declare(self, memory: Memory, is_written: bool) -> str:
        kind = self.type(memory.dtype)
        if memory.operand is None:
            shared = "__shared__ __align__(32) " * (memory.scope != "local")
            return f"{shared}{kind} {memory.name}[{memory.size}];"
        pointer = f"{'const ' * (not is_written)}{kind} *"
        return f"{pointer}{memory.name} = ({pointer}){parameter(memory)};"

    def _word(self, memory: Memory, lanes: int) -> tuple[str, int]:
        """The type that one access moves, and how many of the lanes that is."""
        size = np.dtype(memory.dtype).itemsize
        each = min(lanes, WIDEST_ACCESS // size)
        return _WORDS[each * size] if each > 1 else self.type(memory.dtype), each

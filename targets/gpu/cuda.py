"""CUDA C++. Arithmetic is scalar, as the hardware's is; only accesses to memory are vectors."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from convsmith.core.index import Index
from convsmith.runtime.gpu.plan import Launch

from ..nest import Memory
from .dialect import Dialect, Value, is_aligned, parameter
from .writer import THREAD_DEPTHS

WIDEST_ACCESS = 16  # bytes

_PRELUDE = """\
#include <cuda_fp16.h>
#include <cuda_pipeline_primitives.h>
#include <mma.h>
namespace wmma = nvcuda::wmma;

template <class T, int N> struct alignas(sizeof(T) * N) Pack { T s[N]; };

// __dp4a has no form for unsigned times signed bytes.
__device__ __forceinline__ int dot4(unsigned a, int b, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}
"""


class Cuda(Dialect):
    prelude, has_vector_types = _PRELUDE, False
    types: ClassVar = {
        "float32": "float",
        "float16": "__half",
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
        fits = lanes * np.dtype(memory.dtype).itemsize <= WIDEST_ACCESS
        return memory.scope != "local" and fits and is_aligned(offset, lanes)

    def load(self, memory: Memory, offset: Index, lanes: int, guard: str) -> Value:
        text, kind = self._place(memory, offset, lanes, "const "), self._pack(memory, lanes)
        if memory.scope != "local":
            zero = f"{kind}{{}}" if lanes > 1 else f"({kind})0.0f"
            text = self.out.loaded(kind, f"{guard} ? {text} : {zero}" if guard else text)
        return Value(memory.dtype, (text,) if lanes == 1 else tuple(f"{text}.s[{i}]" for i in range(lanes)))

    def store(self, memory: Memory, offset: Index, lanes: int, value: Value) -> str:
        parts = ", ".join(self.lanes_of(value, lanes))
        whole = f"{self._pack(memory, lanes)}{{{{{parts}}}}}" if lanes > 1 else parts
        return f"{self._place(memory, offset, lanes, '')} = {whole};"

    def atomic_add(self, memory: Memory, offset: Index, text: str) -> str:
        return f"atomicAdd(&{self._place(memory, offset, 1, '')}, {text});"

    def barrier(self, scope: str) -> str:
        return "__syncwarp();" if scope == "warp" else "__syncthreads();"

    def head(self, launch: Launch, operands: Sequence[Memory], written: set[str]) -> str:
        parameters = [
            f"{'const ' * (each.name not in written)}void *__restrict__ {parameter(each)}"
            for each in operands
        ]
        bounds = f"__launch_bounds__({np.prod(launch.block)}, 1)"
        return f'extern "C" __global__ void {bounds}\n{launch.symbol}({", ".join(parameters)})'

    def declare(self, memory: Memory, is_written: bool) -> str:
        kind = self.type(memory.dtype)
        if memory.scope == "wmma.accumulator":
            return (
                f"wmma::fragment<wmma::accumulator, 16, 16, 16, {kind}> {memory.name}[{memory.size // 256}];"
            )
        if memory.operand is None:
            shared = "__shared__ __align__(32) " * (memory.scope != "local")
            return f"{shared}{kind} {memory.name}[{memory.size}];"
        pointer = f"{'const ' * (not is_written)}{kind} *"
        return f"{pointer}{memory.name} = ({pointer}){parameter(memory)};"

    def _pack(self, memory: Memory, lanes: int) -> str:
        return f"Pack<{self.type(memory.dtype)}, {lanes}>" if lanes > 1 else self.type(memory.dtype)

    def _place(self, memory: Memory, offset: Index, lanes: int, qualifier: str) -> str:
        element = self.out.element(memory, offset)
        return f"*({qualifier}{self._pack(memory, lanes)} *)&{element}" if lanes > 1 else element

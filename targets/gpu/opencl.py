"""OpenCL C 1.2. A 16-bit float is a float while it is in a register, so no kernel needs cl_khr_fp16.

Built-in functions get at most four lanes: on a CPU that its LLVM doesn't know, PoCL passes wider vectors
to them in the wrong registers.
"""

from collections.abc import Sequence
from typing import ClassVar

from convsmith.core import index as ix
from convsmith.core.elements import HALF_TYPES
from convsmith.core.index import Index
from convsmith.runtime.gpu.plan import Launch

from ..nest import Memory
from .dialect import Dialect, Value, is_aligned, parameter, prelude_text

QUAD = 4


class Opencl(Dialect):
    prelude, has_vector_types = prelude_text("prelude.cl"), True
    types: ClassVar = {
        "float32": "float",
        "float16": "float",
        "bfloat16": "float",
        "int32": "int",
        "int16": "short",
        "uint16": "ushort",
        "int8": "char",
        "uint8": "uchar",
        "bool": "bool",
    }
    thread_indices: ClassVar = {
        "blockIdx.x": "get_group_id(0)",
        "threadIdx.x": "get_local_id(0)",
        "threadIdx.y": "get_local_id(1)",
        "threadIdx.z": "get_local_id(2)",
    }

    def lanes_of(self, value: Value, count: int) -> Sequence[str]:
        if not value.lanes:
            return super().lanes_of(value, count)
        (name,) = value.parts
        name = name if name.isidentifier() else self.out.named(self.type(value.dtype, count), name)
        return [f"{name}.s{lane:x}" for lane in range(count)]

    def convert(self, text: str, dtype: str, lanes: int = 0) -> str:
        if lanes > QUAD:
            quads = (self.convert(quad, dtype, QUAD) for quad in _quads(text, lanes))
            return self.vector(Value(dtype, tuple(quads)), lanes)
        return f"convert_{self.type(dtype, lanes)}({text})" if lanes else super().convert(text, dtype)

    def reinterpret(self, text: str, dtype: str) -> str:
        return f"as_{self.type(dtype)}({text})"

    def can_move(self, memory: Memory, offset: Index, lanes: int) -> bool:
        if memory.scope == "local":
            return self.register_lanes.setdefault(memory.name, lanes) == lanes and is_aligned(offset, lanes)
        return True

    def load(self, memory: Memory, offset: Index, lanes: int, guard: str) -> Value:
        width = lanes * (lanes > 1)
        text, kind = self._read(memory, offset, lanes), self.type(memory.dtype, width)
        if memory.scope != "local":
            text = self.out.loaded(kind, f"{guard} ? {text} : ({kind})0" if guard else text)
        return Value(memory.dtype, (text,), width)

    def store(self, memory: Memory, offset: Index, lanes: int, value: Value) -> str:
        text = value.parts[0] if lanes == 1 else self.vector(value, lanes)
        if memory.scope == "local":
            return f"{self._register(memory, offset, lanes)} = {text};"
        address, aligned = self._address(memory, offset), is_aligned(offset, lanes)
        if memory.dtype == "bfloat16":
            bits = tuple(f"to_bfloat({lane})" for lane in self.lanes_of(value, lanes))
            return self.store(memory._replace(dtype="uint16"), offset, lanes, Value("uint16", bits))
        if lanes > QUAD and (memory.dtype == "float16" or not aligned):
            quads = enumerate(_quads(self.out.named(self.type(value.dtype, lanes), text), lanes))
            return " ".join(
                self.store(memory, offset.shifted(i * QUAD), QUAD, Value(value.dtype, (quad,), QUAD))
                for i, quad in quads
            )
        if memory.dtype == "float16" and lanes > 1 and aligned:
            return f"STORE_HALVES({lanes}, {text}, {address});"
        if memory.dtype == "float16":
            return f"vstore_half{lanes if lanes > 1 else ''}_rte({text}, 0, {address});"
        if aligned:
            return f"{self._in_place(memory, offset, lanes, '')} = {text};"
        return f"vstore{lanes}({text}, 0, {address});"

    def atomic_add(self, memory: Memory, offset: Index, text: str) -> str:
        return f"add_atomically({self._address(memory, offset)}, {text});"

    def barrier(self) -> str:
        return "barrier(CLK_LOCAL_MEM_FENCE);"

    def head(self, launch: Launch, operands: Sequence[Memory], written: set[str]) -> str:
        parameters = [
            f"__read_only image1d_buffer_t {parameter(each)}"
            if each.name == self.image
            else f"{self._pointer(each, each.name in written, 'void')}restrict {parameter(each)}"
            for each in operands
        ]
        size = f"__attribute__((reqd_work_group_size{launch.block}))"
        return f"__kernel {size}\nvoid {launch.symbol}({', '.join(parameters)})"

    def declare(self, memory: Memory, is_written: bool) -> str:
        if memory.scope == "local":
            lanes = self.register_lanes.get(memory.name, 1)
            return f"{self.type(memory.dtype, lanes * (lanes > 1))} {memory.name}[{memory.size // lanes}];"
        if memory.scope == "shared":
            array = f"{self.type(memory.dtype)} {memory.name}[{memory.size}]"
            return f"__local {array} __attribute__((aligned(64)));"
        if memory.name == self.image:
            return ""
        element = {"float16": "half", "bfloat16": "ushort"}.get(memory.dtype) or self.type(memory.dtype)
        pointer = self._pointer(memory, is_written, element)
        return f"{pointer}{memory.name} = ({pointer}){parameter(memory)};"

    def _read(self, memory: Memory, offset: Index, lanes: int) -> str:
        if memory.scope == "local":
            return self._register(memory, offset, lanes)
        aligned = is_aligned(offset, lanes)
        if lanes > QUAD and (memory.name == self.image or memory.dtype in HALF_TYPES or not aligned):
            quads = (self._read(memory, offset.shifted(i), QUAD) for i in range(0, lanes, QUAD))
            return self.vector(Value(memory.dtype, tuple(quads)), lanes)
        if memory.dtype == "bfloat16":
            bits = self._read(memory._replace(dtype="uint16"), offset, lanes)
            return (
                f"as_float{lanes}(convert_uint{lanes}({bits}) << 16)" if lanes > 1 else f"from_bfloat({bits})"
            )
        if memory.name == self.image:
            assert aligned and lanes == QUAD, "an image is read in whole pixels"
            read = "READ_HALF_PIXEL" if memory.dtype == "float16" else "read_imagef"
            return f"{read}({parameter(memory)}, (int)({self.out.index(ix.quotient(offset, QUAD))}))"
        if memory.dtype == "float16" and lanes > 1 and aligned:
            return f"LOAD_HALVES({lanes}, {self._address(memory, offset)})"
        if memory.dtype == "float16":
            return f"vload_half{lanes if lanes > 1 else ''}(0, {self._address(memory, offset)})"
        if aligned:
            return self._in_place(memory, offset, lanes, "const ")
        return f"vload{lanes}(0, {self._address(memory, offset)})"

    def _in_place(self, memory: Memory, offset: Index, lanes: int, qualifier: str) -> str:
        if lanes == 1:
            return self.out.element(memory, offset)
        pointer = f"{self._space(memory)} {qualifier}{self.type(memory.dtype, lanes)} *"
        return f"*({pointer})({self._address(memory, offset)})"

    def _register(self, memory: Memory, offset: Index, lanes: int) -> str:
        width = self.register_lanes.setdefault(memory.name, lanes)
        whole, lane = (
            f"{memory.name}[{self.out.index(ix.quotient(offset, width))}]",
            ix.remainder(offset, width),
        )
        assert not lane.terms, "a register's lane must be known"
        return whole if lanes == width else f"{whole}.s{lane.constant:x}"

    def _address(self, memory: Memory, offset: Index) -> str:
        return self.out.address(memory, offset)

    def _pointer(self, memory: Memory, is_written: bool, element: str) -> str:
        return f"{self._space(memory)} {'const ' * (not is_written)}{element} *"

    def _space(self, memory: Memory) -> str:
        if memory.scope == "shared":
            return "__local"
        return "__constant" if memory.operand == self.constant else "__global"


def _quads(name: str, lanes: int) -> list[str]:
    return [f"{name}.s{'0123456789abcdef'[first : first + QUAD]}" for first in range(0, lanes, QUAD)]

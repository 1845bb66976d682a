"""Arithmetic on vectors, and the x86 dot-product instructions that LLVM won't find by itself."""

from dataclasses import dataclass
from typing import Any

from tvm import tirx

from convsmith.core.hardware import Target
from convsmith.ops.arithmetic import SHORT_PRODUCT

from .vectors import Value, literal, reinterpreted, vector_type


@dataclass(frozen=True)
class DotInstruction:
    """Adds the products of neighbouring elements of two vectors to each 32-bit lane, without saturating."""

    names: dict[int, str]  # LLVM's, by the number of lanes
    accumulates: bool  # takes the running sums as its first operand

    def apply(self, sums: Value, a: Value, b: Value, lanes: int, depth: int) -> Value:
        operands = [sums.spread(lanes)] * self.accumulates + [
            a.spread(lanes * depth),
            b.spread(lanes * depth),
        ]
        call = tirx.call_llvm_pure_intrin(f"int32x{lanes}", self.names[lanes], *operands)
        result = Value(call, "int32", lanes)
        return result if self.accumulates else operate("Add", "int32", [sums, result])


VPDPBUSD = DotInstruction({n: f"llvm.x86.avx512.vpdpbusd.{n * 32}" for n in (4, 8, 16)}, True)
VPDPWSSD = DotInstruction({n: f"llvm.x86.avx512.vpdpwssd.{n * 32}" for n in (4, 8, 16)}, True)
VPMADDWD = DotInstruction(
    {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}, False
)


def dot_instruction(target: Target, dtype: str, lanes: int) -> DotInstruction | None:
    """The instruction whose first factor is of `dtype`."""
    if target.architecture != "x86_64" or not 4 <= lanes <= target.lanes:
        return None
    if target.has_vnni:
        return {"uint8": VPDPBUSD, "int16": VPDPWSSD}.get(dtype)
    return VPMADDWD if dtype == "int16" else None


def multiply_add(target: Target, name: str, a: Value, b: Value, sums: Value) -> Value:
    """`sums + a * b`. A factor known to be 0 drops the term, even if the other one is NaN."""
    if a.is_zero or b.is_zero:
        return sums
    lanes = max(a.lanes, b.lanes, sums.lanes)
    if sums.dtype == "float32":
        return _call("llvm.fmuladd", "float32", [a, b, sums])
    if name == SHORT_PRODUCT and (instruction := dot_instruction(target, "int16", lanes)):
        a, b = (reinterpreted(Value(v.spread(lanes), "int32", lanes), "int16", 2 * lanes) for v in (a, b))
        return instruction.apply(sums, a, b, lanes, 2)
    if name == SHORT_PRODUCT:
        b = operate("Cast", "int32", [operate("Cast", "int16", [b])])
    return operate("Add", sums.dtype, [sums, operate("Mul", sums.dtype, [a, b])])


def operate(name: str, dtype: str, args: list[Value]) -> Value:
    """Apply the TIR operation `name`, lane by lane."""
    lanes = max(arg.lanes for arg in args)
    if name in ("Add", "Sub") and args[1].is_zero:
        return args[0]
    if name == "Add" and args[0].is_zero:
        return args[1]
    if name in ("Cast", "Mul") and any(arg.is_zero for arg in args):
        return literal(0, dtype)
    if name == "reinterpret":
        return reinterpreted(args[0], dtype, lanes)
    if name == "fabs":
        return _call("llvm.fabs", dtype, args)
    if name == "if_then_else":  # all lanes share the condition, and only one side is evaluated
        return Value(tirx.if_then_else(args[0].expr, *(arg.spread(lanes) for arg in args[1:])), dtype, lanes)
    operands = [arg.spread(lanes) for arg in args]
    if name == "Cast":
        return Value(tirx.Cast(vector_type(dtype, lanes), *operands), dtype, lanes)
    if dtype == "int32" and name in ("Add", "Sub"):
        # Partial sums may wrap, but TVM tells LLVM that no 32-bit sum does, signed or not. LLVM narrows
        # this to the 32-bit instruction without that promise.
        wide = [tirx.Cast(vector_type("int64", lanes), operand) for operand in operands]
        return Value(tirx.Cast(vector_type(dtype, lanes), getattr(tirx, name)(*wide)), dtype, lanes)
    return Value(getattr(tirx, name)(*operands), dtype, lanes)


def _call(name: str, dtype: str, args: list[Value]) -> Value:
    lanes = max(arg.lanes for arg in args)
    operands: list[Any] = [arg.spread(lanes) for arg in args]
    return Value(tirx.call_llvm_pure_intrin(vector_type(dtype, lanes), name, *operands), dtype, lanes)

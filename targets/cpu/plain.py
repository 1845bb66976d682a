"""TVM's own definition of an operator, under one plain schedule, with our calling convention.

Stock TVM lowers it, since it may hold any statement. The outer loops of each stage are the tasks.
"""

import contextlib
import math
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from convsmith.core.hardware import Target

from .codegen import Phase, llvm_target, module_of
from .guards import sequence
from .vectors import int64

WORTH_THREADS = 8192  # iterations
MOST_STACK_BYTES = 1 << 14


def refusal(function: tirx.PrimFunc) -> str | None:
    if not all(
        hasattr(p, "shape") and all(isinstance(n, tirx.IntImm) for n in p.shape) for p in function.params
    ):
        return "TVM's definition has sizes that are known only at run time"
    calls: list[str] = []
    tvm_ffi.structural_walk(
        function.body, (tvm.ir.Call, lambda call: calls.append(getattr(call.op, "name", "")))
    )
    return "TVM's definition needs its runtime" if any("tvm_call" in name for name in calls) else None


def generate(
    symbol: str, function: tirx.PrimFunc, inputs: int, result: int, target: Target
) -> tuple[Any, int, int]:
    """The LLVM module, and its shared and per-thread workspace. Outputs other than `result` go there."""
    lowered, workspace = _lowered(function), [0, 0]
    pointers = [
        tirx.Var(f"operand{i}", tvm.ir.PointerType(tvm.ir.PrimType("uint8"))) for i in range(inputs + 3)
    ]

    def placed(buffer: Any, side: int) -> Any:
        start, room = workspace[side], tirx.decl_buffer((int64(2**40),), "uint8", layout=None)
        workspace[side] += -(-_bytes(buffer) // 64) * 64
        address = tirx.address_of(tirx.BufferLoad(room, [int64(start)]))
        return [
            tirx.DeclBuffer(room, data=pointers[inputs + 1 + side]),
            tirx.DeclBuffer(buffer, data=address),
        ]

    def off_the_stack(node: Any) -> Any:
        return sequence(placed(node.buffer, 1)) if _bytes(node.buffer) > MOST_STACK_BYTES else node

    head, phases = list[Any](), list[Any]()
    for place, tensor in enumerate(lowered.params):
        is_operand = place < inputs or place == inputs + result
        head += (
            [tirx.DeclBuffer(tensor, data=pointers[min(place, inputs)])] if is_operand else placed(tensor, 0)
        )
    for node in lowered.body.seq if isinstance(lowered.body, tirx.SeqStmt) else [lowered.body]:
        if isinstance(node, tirx.AllocBuffer):
            head += placed(node.buffer, 0)
        elif isinstance(node, tirx.DeclBuffer):
            head.append(node)
        else:
            phases.append(tvm_ffi.structural_map(node, (tirx.AllocBuffer, off_the_stack)))
    if any(isinstance(node, tirx.Bind) for node in phases):  # later statements need its value
        phases = [sequence(phases)]
    module = module_of(symbol, pointers, head, [_phase(node) for node in phases], target)
    module = tirx.transform.LowerIntrin()(module)
    return tvm.get_global_func("target.build.llvm")(module, llvm_target(target)), workspace[0], workspace[1]


def _lowered(function: tirx.PrimFunc) -> tirx.PrimFunc:
    sch = s_tir.Schedule(function)
    with contextlib.suppress(ValueError, RuntimeError):  # one without stages, or with sums only, stays serial
        for block in sch.get_child_blocks(sch.get_sblock("root")):
            loops = sch.get_loops(block)
            spatial = loops[: sum(axis.iter_type == axis.DataPar for axis in sch.get(block).iter_vars)]
            if spatial and math.prod(int(sch.get(loop).extent) for loop in loops) >= WORTH_THREADS:
                sch.parallel(sch.fuse(*(spatial[:-1] or spatial)))
    passes = s_tir.transform
    steps = (
        passes.CanonicalizeLoop(),
        passes.LowerInitBlock(),
        passes.PlanAndUpdateBufferAllocationLocation(),
        passes.ConvertBlocksToOpaque(),
        passes.CompactBufferAllocation(),
        passes.LowerMatchBuffer(),
        passes.LowerOpaqueBlock(),
        tirx.transform.FlattenBuffer(),
    )
    flat = tvm.transform.Sequential(steps)(sch.mod)["main"]
    return flat.with_body(
        tvm_ffi.structural_map(flat.body, [(tvm.ir.TensorLoad, _safe_load), (tirx.BufferStore, _safe_store)])
    )


def _phase(node: Any) -> Phase:
    is_parallel = isinstance(node, tirx.For) and node.kind == tirx.ForKind.PARALLEL

    def serial(loop: Any) -> Any:
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    def tasks(first: Any, last: Any) -> tuple[Any, Any]:
        whole = tvm_ffi.structural_map(node, (tirx.For, serial))
        if not is_parallel:
            return int64(1), whole
        first, count = (tirx.Cast(whole.loop_var.ty.dtype, each) for each in (first, last - first))
        return int64(int(whole.extent)), tirx.For(whole.loop_var, first, count, whole.kind, whole.body)

    return tasks


def _safe_load(node: Any) -> Any:
    return tirx.BufferLoad(node.source, _inside(node.source, node.indices))


def _safe_store(node: Any) -> Any:
    return tirx.BufferStore(node.buffer, node.value, _inside(node.buffer, node.indices))


def _inside(buffer: Any, indices: Any) -> list[Any]:
    """TVM trusts indices that come from the data. One out of range is an error, but must not crash."""
    loads: list[Any] = []
    tvm_ffi.structural_walk(indices, (tvm.ir.TensorLoad, loads.append))
    pairs = zip(indices, buffer.shape, strict=True)
    return [tirx.max(tirx.min(i, int(size) - 1), 0) if loads else i for i, size in pairs]


def _bytes(buffer: Any) -> int:
    return math.prod(map(int, buffer.shape)) * np.dtype(str(buffer.dtype)).itemsize

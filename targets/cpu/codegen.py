"""Loop nests to LLVM functions with the plain C signature that the runtime's shim calls."""

from typing import Any

import tvm
from tvm import tirx

from convsmith.core.hardware import Target
from convsmith.ops.signature import Slot

from ..nest import BATCH, Nest
from .access import Accessor
from .expand import Expander, sequence
from .vectors import int64

# The schedule has unrolled and ordered the instructions to fit the registers. LLVM's own unrolling and
# reordering would lengthen live ranges and spill, and they double the time of a build.
_KEEP_THE_SCHEDULE = ("-unroll-threshold-aggressive:uint=0", "-enable-misched:bool=false")


def llvm_target(target: Target) -> tvm.target.Target:
    options = {
        "mcpu": target.llvm_cpu,
        "mattr": list(target.llvm_features),
        "cl-opt": list(_KEEP_THE_SCHEDULE),
    }
    return tvm.target.Target(
        {"kind": "llvm", "mtriple": f"{target.architecture}-unknown-linux-gnu", **options}
    )


def generate(nests: dict[str, Nest], target: Target) -> Any:
    """An LLVM module with one function for each symbol in `nests`."""
    llvm = llvm_target(target)
    functions = {
        symbol: _function(nest, target).with_attr(
            {"global_symbol": symbol, "target": llvm, "tirx.noalias": True}
        )
        for symbol, nest in nests.items()
    }
    return tvm.get_global_func("target.build.llvm")(tvm.IRModule(functions), llvm)


def _function(nest: Nest, target: Target) -> tirx.PrimFunc:
    pointers = [tirx.Var(slot.name.lower(), tvm.ir.PointerType(tvm.ir.PrimType("uint8"))) for slot in Slot]
    batch, phase, thread, threads = (
        tirx.Var(name, "int64") for name in ("batch", "phase", "thread", "threads")
    )
    buffers, statements = {}, []
    for name, memory in nest.memories.items():
        if memory.slot is None:
            buffers[name] = tirx.decl_buffer((memory.size,), memory.dtype, name, scope="local", layout=None)
            statements.append(tirx.AllocBuffer(buffers[name]))
        else:  # users' arrays are only aligned to their elements
            buffers[name] = tirx.decl_buffer(
                (int64(2**40),), memory.dtype, name, data_alignment=1, layout=None
            )
            statements.append(tirx.DeclBuffer(buffers[name], data=pointers[memory.slot]))
    access = Accessor(target, buffers)
    access.enter_loop(BATCH.depth, batch)
    expander = Expander(access, nest.memories)
    for number, root in enumerate(nest.phases):
        statements.append(
            tirx.IfThenElse(tirx.EQ(phase, int64(number)), expander.phase(root, thread, threads), None)
        )
    body = sequence([*statements, tirx.Return(tirx.const(0))])
    return tirx.PrimFunc([*pointers, batch, phase, thread, threads], body, tvm.ir.PrimType("int32"))

"""Loop nests to LLVM functions with the one calling convention, `Function` in runtime/c/claims.c."""

import os
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import tirx

from convsmith.core.hardware import Target

from ..nest import Nest
from .access import Accessor
from .bfloat import with_bfloat_instructions
from .expand import PASS, SETUP, TASKS, THREADS, Expander
from .guards import sequence
from .skipping import skip_zero_terms
from .tasks import THREAD_WORK, Tasks
from .vectors import int64, vector_type

# The schedule has vectorized, unrolled and ordered the instructions to fit the registers. LLVM's own passes
# for that would lengthen live ranges and spill, and they more than double the time of a build.
_KEEP_THE_SCHEDULE = (
    "-unroll-threshold-aggressive:uint=0",
    "-enable-misched:bool=false",
    "-vectorize-slp:bool=false",
    "-vectorize-loops:bool=false",
    "-sink-insts-to-avoid-spills:bool=true",  # an epilogue's constants would stay in a full tile's registers
)
_INT32 = tvm.ir.PrimType("int32")
_PHASE = tirx.Var("phase", "int64")
_DONE = tirx.Return(tirx.const(0))  # all that TVM lets a function return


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
    module = tvm.IRModule()
    for symbol, nest in nests.items():
        module.update(_expanded(symbol, nest, target))
    built = tvm.get_global_func("target.build.llvm")(module, llvm_target(target))
    return with_bfloat_instructions(built) if target.dot("bfloat16") else built


def object_code(module: Any) -> bytes:
    """LLVM ends the whole process if a write fails, so it only ever writes to memory."""
    with open(os.memfd_create("kernel"), "rb") as memory:
        module.write_to_file(f"/proc/self/fd/{memory.fileno()}", "o")
        return memory.read()


def _module_of(
    symbol: str,
    nest: Nest,
    pointers: Sequence[Any],
    extents: Sequence[Any],
    access: Accessor,
    head: list[Any],
) -> tvm.IRModule:
    """Wraps the phases in a function. `pointers` are the operands and the two workspaces."""
    first, last, (answer,) = tirx.Var("first", "int64"), tirx.Var("last", "int64"), _pointers("answer")
    progress = tirx.decl_buffer((5,), "int64", "progress", layout=None)
    statements = [tirx.DeclBuffer(progress, data=answer), tirx.BufferStore(progress, int64(-1), [TASKS])]
    start, length = nest.repeated.start, max(len(nest.repeated), 1)
    rounds = access.index(nest.rounds)
    access.enter_loop(nest.extents, tirx.Div(_PHASE - int64(start), int64(length)))
    for number, root in enumerate(nest.phases):
        root, tests = skip_zero_terms(root, nest.extents), nest.conditions.get(root)
        tasks = Tasks(root, nest.extents, nest.operands + 1)
        work = Expander(access, nest.memories, tasks, first, last, progress).phase(root)
        work = tirx.IfThenElse(access.condition(tests), work, None) if tests else work
        threads = tirx.Div(access.index(tasks.work), int64(THREAD_WORK))
        fields = {
            TASKS: access.index(tasks.count),
            THREADS: tirx.Max(threads, int64(1)),
            SETUP: int64(tasks.setup),
            PASS: tirx.Max(access.index(tasks.in_a_pass), int64(1)),
        }
        steps = [tirx.BufferStore(progress, value, [field]) for field, value in fields.items()]
        is_due = tirx.EQ(_PHASE, int64(number) + (rounds - 1) * int64(len(nest.repeated) * (number >= start)))
        if number in nest.repeated:
            is_due = tirx.all(
                int64(start) <= _PHASE,
                int64(start) + rounds * int64(length) > _PHASE,
                tirx.EQ(tirx.Mod(_PHASE - int64(start), int64(length)), int64(number - start)),
            )
        statements.append(
            tirx.IfThenElse(
                is_due, sequence([*steps, tirx.IfThenElse(tirx.LT(first, last), work, None)]), None
            )
        )
    parameters = [*pointers, *extents, _PHASE, first, last, answer]
    inner = tvm.ir.GlobalVar(f"{symbol}_tasks")
    functions = {
        inner: tirx.PrimFunc(parameters, sequence([*head, *statements, _DONE]), _INT32),
        tvm.ir.GlobalVar(symbol): _entry(inner, len(pointers) - 2, len(extents)).with_attr(
            "global_symbol", symbol
        ),
    }
    attributes = {"target": llvm_target(access.target), "tirx.noalias": True}
    return tvm.IRModule({name: each.with_attr(attributes) for name, each in functions.items()})


def _entry(inner: Any, operand_count: int, extent_count: int) -> tirx.PrimFunc:
    """Unpacks the lists for an inner function, whose pointers LLVM then knows not to alias."""
    lists, workspace = _pointers("operands", "extents"), _pointers("shared", "scratch")
    operands, extents = (tirx.decl_buffer((64,), "int64", each.name, layout=None) for each in lists)
    numbers = [*(tirx.Var(name, "int64") for name in ("phase", "first", "last")), *_pointers("tasks")]
    arguments = [
        *(tirx.reinterpret("handle", tirx.BufferLoad(operands, [i])) for i in range(operand_count)),
        *workspace,
        *(tirx.BufferLoad(extents, [i]) for i in range(extent_count)),
        *numbers,
    ]
    body = [
        tirx.DeclBuffer(each, data=pointer) for each, pointer in zip((operands, extents), lists, strict=True)
    ]
    body += [tirx.Evaluate(tvm.ir.Call(inner, arguments, ret_ty=_INT32)), _DONE]
    return tirx.PrimFunc([*lists, *workspace, *numbers], sequence(body), _INT32)


def _expanded(symbol: str, nest: Nest, target: Target) -> tvm.IRModule:
    pointers = _pointers(*(f"operand{i}" for i in range(nest.operands + 2)))
    extents = [tirx.Var(f"extent{i}", "int64") for i in range(nest.extents)]
    buffers, statements = {}, []
    for name, memory in nest.memories.items():
        dtype = vector_type(memory.dtype, 1)
        if memory.operand is None:
            buffers[name] = tirx.decl_buffer((memory.size,), dtype, name, scope="local", layout=None)
            statements.append(tirx.AllocBuffer(buffers[name]))
        else:  # users' arrays are only aligned to their elements
            buffers[name] = tirx.decl_buffer((int64(2**40),), dtype, name, data_alignment=1, layout=None)
            statements.append(tirx.DeclBuffer(buffers[name], data=pointers[memory.operand]))
    access = Accessor(target, buffers, nest.extents, statements)
    for depth, value in enumerate(extents):
        access.enter_loop(depth, value)
    return _module_of(symbol, nest, pointers, extents, access, statements)


def _pointers(*names: str) -> list[Any]:
    return [tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType("uint8"))) for name in names]

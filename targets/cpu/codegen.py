"""Loop nests to LLVM functions with the one calling convention, `Function` in runtime/c/team.c."""

from typing import Any

import tvm
from tvm import tirx

from convsmith.core.hardware import Target

from ..nest import Nest
from .access import Accessor
from .expand import Expander, sequence
from .vectors import int64

# The schedule has unrolled and ordered the instructions to fit the registers. LLVM's own unrolling and
# reordering would lengthen live ranges and spill, and they double the time of a build.
_KEEP_THE_SCHEDULE = ("-unroll-threshold-aggressive:uint=0", "-enable-misched:bool=false")
_INT32 = tvm.ir.PrimType("int32")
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
    llvm = llvm_target(target)
    functions: dict[Any, tirx.PrimFunc] = {}
    for symbol, nest in nests.items():
        functions |= _functions(symbol, nest, target)
    module = tvm.IRModule(
        {name: each.with_attr({"target": llvm, "tirx.noalias": True}) for name, each in functions.items()}
    )
    return tvm.get_global_func("target.build.llvm")(module, llvm)


def _functions(symbol: str, nest: Nest, target: Target) -> dict[Any, tirx.PrimFunc]:
    """The entry unpacks its lists for an inner function, whose pointers LLVM then knows not to alias."""
    inner = tvm.ir.GlobalVar(f"{symbol}_tasks")
    lists, workspace = _pointers("operands", "extents"), _pointers("shared", "scratch")
    operands, extents = (tirx.decl_buffer((64,), "int64", each.name, layout=None) for each in lists)
    numbers = [*(tirx.Var(name, "int64") for name in ("phase", "first", "last")), *_pointers("tasks")]
    arguments = [
        *(tirx.reinterpret("handle", tirx.BufferLoad(operands, [i])) for i in range(nest.operands)),
        *workspace,
        *(tirx.BufferLoad(extents, [i]) for i in range(nest.extents)),
        *numbers,
    ]
    body = [
        tirx.DeclBuffer(each, data=pointer) for each, pointer in zip((operands, extents), lists, strict=True)
    ]
    body += [tirx.Evaluate(tvm.ir.Call(inner, arguments, ret_ty=_INT32)), _DONE]
    entry = tirx.PrimFunc([*lists, *workspace, *numbers], sequence(body), _INT32)
    return {inner: _tasks(nest, target), tvm.ir.GlobalVar(symbol): entry.with_attr("global_symbol", symbol)}


def _tasks(nest: Nest, target: Target) -> tirx.PrimFunc:
    pointers = _pointers(*(f"operand{i}" for i in range(nest.operands + 2)))
    extents = [tirx.Var(f"extent{i}", "int64") for i in range(nest.extents)]
    phase, first, last = (tirx.Var(name, "int64") for name in ("phase", "first", "last"))
    buffers, statements = {}, []
    for name, memory in nest.memories.items():
        if memory.operand is None:
            buffers[name] = tirx.decl_buffer((memory.size,), memory.dtype, name, scope="local", layout=None)
            statements.append(tirx.AllocBuffer(buffers[name]))
        else:  # users' arrays are only aligned to their elements
            buffers[name] = tirx.decl_buffer(
                (int64(2**40),), memory.dtype, name, data_alignment=1, layout=None
            )
            statements.append(tirx.DeclBuffer(buffers[name], data=pointers[memory.operand]))
    access, each_round = Accessor(target, buffers), int64(len(nest.phases))
    for depth, value in enumerate([*extents, tirx.Div(phase, each_round)]):
        access.enter_loop(depth, value)
    (answer,), tasks = _pointers("answer"), tirx.decl_buffer((1,), "int64", "tasks", layout=None)
    statements += [tirx.DeclBuffer(tasks, data=answer), tirx.BufferStore(tasks, int64(-1), [0])]
    expander, exists = Expander(access, nest.memories), tirx.LT(phase, access.index(nest.rounds) * each_round)
    for number, root in enumerate(nest.phases):
        count, work = expander.phase(root, first, last)
        steps = [tirx.BufferStore(tasks, count, [0]), tirx.IfThenElse(tirx.LT(first, last), work, None)]
        is_due = tirx.And(exists, tirx.EQ(tirx.Mod(phase, each_round), int64(number)))
        statements.append(tirx.IfThenElse(is_due, sequence(steps), None))
    parameters = [*pointers, *extents, phase, first, last, answer]
    return tirx.PrimFunc(parameters, sequence([*statements, _DONE]), _INT32)


def _pointers(*names: str) -> list[Any]:
    return [tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType("uint8"))) for name in names]

"""AVX-512's bfloat16 instructions, although TVM's LLVM back end crashes on that type.

They are emitted as outside functions of integer vectors. LLVM once declared them so, and still reads that.
"""

import os
from typing import Any

import tvm
from tvm import tirx

from .vectors import vector_type

_STAND_IN, _INTRINSIC = "convsmith.bfloat16.", "llvm.x86.avx512bf16."


def bfloat_instruction(name: str, dtype: str, lanes: int, *operands: Any) -> Any:
    return tirx.call_pure_extern(vector_type(dtype, lanes), f"{_STAND_IN}{name}.{32 * lanes}", *operands)


def with_bfloat_instructions(module: Any) -> Any:
    text = module.inspect_source("ll")
    if _STAND_IN not in text:
        return module
    text = text.replace("private dllexport", "private")  # TVM writes what LLVM won't read
    with open(os.memfd_create("kernel"), "w") as memory:
        print(text.replace(_STAND_IN, _INTRINSIC), file=memory, flush=True)
        return tvm.get_global_func("ffi.Module.load_from_file.ll")(f"/proc/self/fd/{memory.fileno()}", "ll")

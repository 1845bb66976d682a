"""An export's C functions, and the header that declares them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from convsmith.core.hardware import Target
from convsmith.core.problem import Problem, is_quantized, operand_shapes, result_channels

from .manifest import Exported

C_TYPES = {
    "float32": "float",
    "float16": "uint16_t",
    "uint8": "uint8_t",
    "int8": "int8_t",
    "int32": "int32_t",
}

_COMMON = """\
/* Convolution kernels built by convsmith for @targets@.

   Arrays are contiguous and may not overlap; a float16 is held in a uint16_t. _X_ELEMENTS and _Y_ELEMENTS
   are for one image. _pack turns weights, bias (or NULL) and quantization into _packed_bytes() bytes, once;
   those serve only this library, on this machine. Calls may run at once if each has its own workspace.
@notes@ */
#ifndef @NAME@_H
#define @NAME@_H
#include <stddef.h>
#include <stdint.h>
#ifdef __cplusplus
extern "C" {
#endif

/* What the functions return. */
enum { @NAME@_OK, @NAME@_UNSUPPORTED, @NAME@_BAD_ARGUMENT, @NAME@_NO_MEMORY, @NAME@_DEVICE_ERROR };
const char *@name@_describe(int status);

/* As in ONNX. The weights have w_count scales and zero points: 1, or one for each leading channel.
   w_zero_points may be NULL, for zeros. With an int32 result the scales and y_zero_point are unused. */
typedef struct {
    float x_scale, y_scale;
    int32_t x_zero_point, y_zero_point;
    const float *w_scales;
    const int32_t *w_zero_points;
    size_t w_count;
} @name@_quant;
"""
_CPU_NOTES = """\
   threads is at most 1024, and 0 means OpenMP's usual count. workspace has _workspace_bytes(threads) bytes;
   with NULL the library keeps one of its own. Memory that starts on a 64-byte boundary is the fastest."""
_CPU = """
/* The build that this CPU gets, or NULL if none fits; then every call returns @NAME@_UNSUPPORTED. */
const char *@name@_target(void);
"""
_GPU_NOTES = """\
   _pack reads host memory, and waits. All other arrays are device memory: cl_mem handles for OpenCL, and
   pointers on 16-byte boundaries for CUDA. _run only enqueues. One thread at a time may use a device."""
_GPU = """
/* queue is an in-order cl_command_queue, or a stream of the current CUDA context. NULL means the first
   OpenCL device, GPUs first; or CUDA's default stream, on device 0 if no context is current.
   Without a driver or a device it returns @NAME@_UNSUPPORTED. */
typedef struct @name@_device @name@_device;
int @name@_open(void *queue, @name@_device **device);
void @name@_close(@name@_device *device);

/* For callers without memory of their own. Copies wait for the queue. */
int @name@_allocate(@name@_device *device, size_t bytes, void **memory);
void @name@_free(@name@_device *device, void *memory);
int @name@_upload(@name@_device *device, void *memory, const void *host, size_t bytes);
int @name@_download(@name@_device *device, void *host, void *memory, size_t bytes);
"""


class Function(NamedTuple):
    declaration: str
    body: str


def identifiers(problems: Iterable[Problem]) -> dict[Problem, str]:
    """From the problems' names; distinct even in capitals."""
    found: dict[Problem, str] = {}
    taken = set()
    for problem in problems:
        if problem not in found:
            stem = name = (
                re.sub("[^A-Za-z0-9]+", "_", problem.name or "")[-64:].strip("_") or f"conv{len(found)}"
            )
            while name.upper() in taken:
                stem = name = f"{stem}_{len(found)}"
            found[problem] = name
            taken.add(name.upper())
    return found


@dataclass(frozen=True)
class Interface:
    name: str
    builds: list[Exported]  # by target, the best first

    @property
    def on_cpu(self) -> bool:
        return isinstance(self.builds[0].artefact.target, Target)

    @property
    def kernels(self) -> list[Exported]:
        return [each for each in self.builds if each.artefact.target == self.builds[0].artefact.target]

    def fill(self, template: str) -> str:
        return template.replace("@name@", self.name).replace("@NAME@", self.name.upper())

    def header(self) -> str:
        targets = ", ".join(dict.fromkeys(each.artefact.target.name for each in self.builds))
        notes, own = (_CPU_NOTES, _CPU) if self.on_cpu else (_GPU_NOTES, _GPU)
        parts = [self.fill(_COMMON + own).replace("@targets@", targets).replace("@notes@", notes)]
        for number, kernel in enumerate(self.kernels):
            declarations = [f"{function.declaration};" for function in self.functions(number)]
            parts.append("\n".join([*_description(kernel), *declarations, ""]))
        return "\n".join([*parts, "#ifdef __cplusplus\n}\n#endif\n#endif\n"])

    def functions(self, number: int) -> list[Function]:
        """Their bodies call the functions of c/cpu.c or c/gpu.c."""
        kernel = self.kernels[number]
        problem, name = kernel.artefact.problem, kernel.c_name
        head = [] if self.on_cpu else [f"{self.name}_device *device"]
        tail = ["void *workspace", *["int threads"] * self.on_cpu]
        place, threads = (
            ("workspace, threads", "int threads") if self.on_cpu else ("workspace, device", "void")
        )

        def array(dtype: str, label: str, const: str = "const ") -> str:
            return f"{const}{C_TYPES.get(dtype, 'void')} *{label}" if self.on_cpu else f"void *{label}"

        def function(suffix: str, parameters: list[str], body: str) -> Function:
            return Function(f"int {name}_{suffix}({', '.join([*head, *parameters])})", body)

        sizes = [
            Function(
                f"size_t {name}_workspace_bytes({threads})",
                f"workspace_bytes({number}{', threads' * self.on_cpu})",
            )
        ]
        first, second, _ = operand_shapes(problem)
        opening = ["int64_t batch", array(problem.dtype, first)]
        if problem.direction == "backward_weight":
            results = [array(problem.dtype, label, "") for label in ("dw", "db")]
            parameters = [
                *opening,
                array(problem.dtype, second),
                "float alpha",
                "float beta",
                *results,
                *tail,
            ]
            return [
                *sizes,
                function(
                    "run", parameters, f"gradient({number}, batch, x, dy, alpha, beta, dw, db, {place})"
                ),
            ]
        quantized, out = is_quantized(problem), "y" if problem.direction == "forward" else "dx"
        constants = [
            f"const {C_TYPES[problem.w_dtype]} *w",
            f"const {C_TYPES['int32' if quantized else problem.dtype]} *bias",
        ]
        constants += [f"const {self.name}_quant *quant"] * quantized + ["void *packed"] + tail * self.on_cpu
        operands = [*opening, array("", "packed"), *[array(problem.out_dtype, "residual")] * problem.residual]
        quant, residual = "quant" if quantized else "NULL", "residual" if problem.residual else "NULL"
        return [
            *sizes,
            Function(f"size_t {name}_packed_bytes(void)", f"packed_bytes({number})"),
            function(
                "pack",
                constants,
                f"pack({number}, w, bias, {quant}, packed, {place if self.on_cpu else 'device'})",
            ),
            function(
                "run",
                [*operands, array(problem.out_dtype, out, ""), *tail],
                f"run({number}, batch, {first}, packed, {residual}, {out}, {place})",
            ),
        ]


def _description(kernel: Exported) -> list[str]:
    problem = kernel.artefact.problem
    rule = (
        "It takes any batch; it was built for _BATCH."
        if kernel.artefact.takes_any_batch
        else "batch must be _BATCH."
    )
    if problem.direction == "backward_weight":
        rule += " dw = alpha * gradient + beta * dw, and so db unless it is NULL."
    sizes = {
        "BATCH": problem.batch,
        "X_ELEMENTS": math.prod(problem.x_shape[1:]),
        "W_ELEMENTS": math.prod(problem.w_shape),
        "Y_ELEMENTS": math.prod(problem.y_shape[1:]),
        "BIAS_ELEMENTS": result_channels(problem),
    }
    return [
        f"/* {problem}",
        f"   x {problem.x_shape}, w {problem.w_shape}, y {problem.y_shape}, {problem.layout}.",
        f"   {rule} */",
        *(f"#define {kernel.c_name.upper()}_{key} {size}" for key, size in sizes.items()),
    ]

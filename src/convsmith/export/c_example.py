"""An export's example.c: calls each kernel on made-up operands, and compares samples with the reference."""

import math
from typing import Any

import numpy as np

from convsmith.compiler.checking import case_for, error_bound
from convsmith.core.problem import BYTE_TYPES, Problem, is_quantized, operand_shapes, result_channels
from convsmith.core.quant import Quant

from .c_interface import Interface
from .manifest import Exported

SAMPLES = 48
SEEDS = {"first": 1, "second": 2, "bias": 3, "residual": 4}

_OPENING = """\
/* Calls each kernel of this folder and checks its result. Build and run it with
       cc example.c -I. -L. -l@name@ && LD_LIBRARY_PATH=. ./a.out */
#include <stdio.h>
#include <stdlib.h>

#include "@name@.h"

typedef enum { FLOAT32, FLOAT16, UINT8, INT8, INT32 } Type;
typedef struct { size_t index; double value; } Sample; /* of the float64 reference's result */
static const size_t BYTES[] = {4, 2, 1, 1, 4};

static void require(int status) {
    if (status == @NAME@_OK) return;
    fprintf(stderr, "%s\\n", @name@_describe(status));
    exit(1);
}

static void *allocated(size_t bytes) {
    void *memory = malloc(bytes ? bytes : 1);
    if (!memory) require(@NAME@_NO_MEMORY);
    return memory;
}

/* Floating-point values are 128ths, which a float16 holds exactly. */
static void *made_up(Type type, size_t count, uint32_t seed) {
    void *array = allocated(count * BYTES[type]);
    for (size_t i = 0; i < count; i++) {
        uint32_t mixed = ((uint32_t)i + (seed << 28)) * 2654435761u;
        int value = (int)((mixed ^ mixed >> 15) * 2246822519u >> 24) - 128, size = abs(value), exponent = 18;
        while (size && size < 1024) size *= 2, exponent--;
        if (type == FLOAT32) ((float *)array)[i] = value / 128.0f;
        int half = size ? (value < 0) << 15 | exponent << 10 | (size - 1024) : 0;
        if (type == FLOAT16) ((uint16_t *)array)[i] = half;
        if (type == UINT8) ((uint8_t *)array)[i] = value + 128;
        if (type == INT8) ((int8_t *)array)[i] = value;
        if (type == INT32) ((int32_t *)array)[i] = value;
    }
    return array;
}

static double element(Type type, const void *array, size_t i) {
    if (type == FLOAT32) return ((const float *)array)[i];
    if (type == UINT8) return ((const uint8_t *)array)[i];
    if (type == INT8) return ((const int8_t *)array)[i];
    if (type == INT32) return ((const int32_t *)array)[i];
    int bits = ((const uint16_t *)array)[i], exponent = bits >> 10 & 31;
    double fraction = bits & 1023;
    double size = (exponent ? (fraction + 1024) * (1u << (exponent - 1)) : fraction) / (1 << 24);
    return bits >> 15 ? -size : size;
}

static int check(const char *name, Type type, const void *result, const Sample *samples, int count,
                 double allowed) {
    for (int i = 0; i < count; i++) {
        double found = element(type, result, samples[i].index), expected = samples[i].value;
        if (found >= expected - allowed && found <= expected + allowed) continue;
        printf("%s: FAILED: element %zu is %g; expected %g\\n", name, samples[i].index, found, expected);
        return 1;
    }
    printf("%s: ok\\n", name);
    return 0;
}
"""
_DEVICE = """
static @name@_device *device;

static void *on_device(size_t bytes) {
    void *memory;
    require(@name@_allocate(device, bytes, &memory));
    return memory;
}

static void *made_up_on_device(Type type, size_t count, uint32_t seed) {
    void *host = made_up(type, count, seed), *memory = on_device(count * BYTES[type]);
    require(@name@_upload(device, memory, host, count * BYTES[type]));
    free(host);
    return memory;
}
"""


def text(interface: Interface) -> str:
    parts = [interface.fill(_OPENING + _DEVICE * (not interface.on_cpu))]
    parts += [_function(interface, kernel) for kernel in interface.kernels]
    calls = [f"    failures += try_{kernel.c_name}();" for kernel in interface.kernels]
    if interface.on_cpu:
        opening = "    if (!@name@_target()) require(@NAME@_UNSUPPORTED);\n"
        opening += '    printf("target: %s\\n", @name@_target());'
    else:
        opening, calls = "    require(@name@_open(NULL, &device));", [*calls, "    @name@_close(device);"]
    body = ["int main(void) {", "    int failures = 0;", opening, *calls, "    return failures > 0;", "}\n"]
    return "\n".join([*parts, interface.fill("\n".join(body))])


def _function(interface: Interface, kernel: Exported) -> str:
    problem, name, on_cpu = kernel.artefact.problem, kernel.c_name, interface.on_cpu
    macro, is_gradient, quantized = (
        name.upper(),
        problem.direction == "backward_weight",
        is_quantized(problem),
    )
    x, w, y = (f"{'batch * ' * (key != 'W')}{macro}_{key}_ELEMENTS" for key in "XWY")
    first, second, out = {"forward": (x, w, y), "backward_data": (y, w, x), "backward_weight": (x, y, w)}[
        problem.direction
    ]
    made_up, allocated = ("made_up", "allocated") if on_cpu else ("made_up_on_device", "on_device")
    head, threads, result_type = "device, " * (not on_cpu), ", threads" * on_cpu, problem.out_dtype.upper()
    second_maker, result = made_up if is_gradient else "made_up", "out" if on_cpu else "result"
    arrays = {
        "first": f"{made_up}({problem.dtype.upper()}, {first}, {SEEDS['first']})",
        "second": f"{second_maker}({problem.w_dtype.upper()}, {second}, {SEEDS['second']})",
        "out": f"{allocated}({out} * BYTES[{result_type}])",
        "workspace": f"{allocated}({name}_workspace_bytes({'threads' * on_cpu}))",
    }
    if is_gradient:
        calls = [f"require({name}_run({head}batch, first, second, 1, 0, out, NULL, workspace{threads}));"]
    else:
        arrays["bias"] = f"made_up({_bias_type(problem).upper()}, {macro}_BIAS_ELEMENTS, {SEEDS['bias']})"
        arrays["packed"] = f"{allocated}({name}_packed_bytes())"
        arrays |= (
            {"residual": f"{made_up}({result_type}, {out}, {SEEDS['residual']})"} if problem.residual else {}
        )
        quant, residual = "&quant, " * quantized, "residual, " * problem.residual
        lent = ", workspace, threads" * on_cpu
        calls = [
            *(_c_quant(interface.name, _quant(problem)) if quantized else ()),
            f"require({name}_pack({head}second, bias, {quant}packed{lent}));",
            f"require({name}_run({head}batch, first, packed, {residual}out, workspace{threads}));",
        ]
    if not on_cpu:
        arrays["result"] = f"allocated({out} * BYTES[{result_type}])"
        calls.append(
            f"require({interface.name}_download(device, result, out, {out} * BYTES[{result_type}]));"
        )
    samples, allowed = _samples(problem)
    lines = [
        f"static const Sample samples[] = {{{', '.join(samples or ['{0, 0}'])}}};",
        f"const size_t batch = {macro}_BATCH;",
        *["const int threads = 0; /* all of them */"] * on_cpu,
        *(f"void *{label} = {making};" for label, making in arrays.items()),
        *calls,
        f'int failed = check("{name}", {result_type}, {result}, samples, {len(samples)}, {allowed:g});',
        *(
            f"{interface.name}_free(device, {label});"
            if "on_device" in making.partition("(")[0]
            else f"free({label});"
            for label, making in arrays.items()
        ),
        "return failed;",
    ]
    return "\n".join(
        [f"/* {problem} */", f"static int try_{name}(void) {{", *(f"    {line}" for line in lines), "}\n"]
    )


def _bias_type(problem: Problem) -> str:
    return "int32" if is_quantized(problem) else problem.dtype


def _made_up(dtype: str, shape: tuple[int, ...], role: str) -> np.ndarray:
    """As the C function of that name."""
    mixed = (np.arange(math.prod(shape), dtype="uint32") + np.uint32(SEEDS[role] << 28)) * np.uint32(
        2654435761
    )
    values = ((mixed ^ mixed >> 15) * np.uint32(2246822519) >> 24).astype("int32").reshape(shape) - 128
    return (values / 128 if dtype.startswith("float") else values + 128 * (dtype == "uint8")).astype(dtype)


def _quant(problem: Problem) -> Quant:
    x, w, y = (128 * (dtype == "uint8") for dtype in (problem.dtype, problem.w_dtype, problem.out_dtype))
    if problem.out_dtype == "int32":
        return Quant(x_zero_point=x + 3, w_zero_point=w)
    w_scale = 2.0 ** -round(6 + math.log2(math.prod(problem.w_shape[1:])) / 2)  # so that few results saturate
    scales = {"x_scale": 1 / 32, "w_scale": w_scale, "y_scale": 1 / 16}
    return Quant(**scales, x_zero_point=x + 3, w_zero_point=w, y_zero_point=y - 5, y_dtype=problem.out_dtype)


def _c_quant(name: str, quant: Quant) -> list[str]:
    scalars = f"{quant.x_scale}, {quant.y_scale or 1}, {quant.x_zero_point}, {quant.y_zero_point}"
    return [
        f"const float w_scale = {quant.w_scale};",
        f"const int32_t w_zero_point = {quant.w_zero_point};",
        f"const {name}_quant quant = {{{scalars}, &w_scale, &w_zero_point, 1}};",
    ]


def _samples(problem: Problem) -> tuple[list[str], float]:
    """And how far each may be off."""
    first, second, out = operand_shapes(problem).values()
    options: dict[str, Any] = {"quant": _quant(problem)} if is_quantized(problem) else {}
    if problem.direction != "backward_weight":
        options["bias"] = _made_up(_bias_type(problem), (result_channels(problem),), "bias")
    if problem.residual:
        options["residual"] = _made_up(problem.dtype, out, "residual")
    case = case_for(
        problem, _made_up(problem.dtype, first, "first"), _made_up(problem.w_dtype, second, "second"), options
    )
    expected = case.lowest.ravel()
    places = np.random.default_rng(0).choice(expected.size, min(SAMPLES, expected.size), replace=False)
    is_rounded = problem.out_dtype in BYTE_TYPES  # and a tie may go either way
    allowed = 1 if is_rounded else error_bound(problem) * case.scale
    return [f"{{{i}, {expected[i]:.10g}}}" for i in sorted(places)], allowed

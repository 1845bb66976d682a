/* The CPU functions in TVM's calling convention. docs/deployment.md lists their arguments. */
#include <stdio.h>
#include <tvm/ffi/c_api.h>

typedef struct {
    int kernel;
    const TVMFFIAny *next, *end;
    int64_t batch; /* -1 until an image has set it */
    char fault[200];
} Arguments;

static void *refuse(Arguments *arguments, const char *name, const char *expected) {
    if (!*arguments->fault) snprintf(arguments->fault, sizeof arguments->fault, "%s: expected %s", name, expected);
    return NULL;
}

static int is_contiguous(const DLTensor *tensor) {
    int64_t step = 1;
    for (int axis = tensor->ndim - 1; tensor->strides && axis >= 0; step *= tensor->shape[axis--])
        if (tensor->shape[axis] > 1 && tensor->strides[axis] != step) return 0;
    return 1;
}

/* A first size of -1 stands for the batch. */
static void *take_tensor(Arguments *arguments, const char *name, Type type, int rank, const int64_t *shape, int64_t first) {
    const TVMFFIAny *value = arguments->next < arguments->end ? arguments->next++ : NULL;
    if (!value || (value->type_index != kTVMFFITensor && value->type_index != kTVMFFIDLTensorPtr))
        return refuse(arguments, name, "a tensor");
    const DLTensor *tensor = (const DLTensor *)((char *)value->v_ptr + (value->type_index == kTVMFFITensor) * sizeof(TVMFFIObject));
    int code = type.kind == 'f' ? kDLFloat : type.kind == 'b' ? kDLBfloat : type.kind == 'u' || type.bits == 4 ? kDLUInt : kDLInt;
    if (tensor->dtype.code != code || tensor->dtype.bits != 8 * type.bytes || tensor->dtype.lanes != 1)
        return refuse(arguments, name, "another element type");
    if (tensor->ndim == rank && first < 0 && arguments->batch < 0) arguments->batch = tensor->shape[0];
    if (tensor->ndim != rank || tensor->shape[0] != (first < 0 ? arguments->batch : first) ||
        memcmp(tensor->shape + 1, shape + 1, (rank - 1) * sizeof *shape))
        return refuse(arguments, name, "another shape");
    if (tensor->device.device_type != kDLCPU || !is_contiguous(tensor)) return refuse(arguments, name, "contiguous CPU memory");
    return (char *)tensor->data + tensor->byte_offset;
}

static void *take_operand(Arguments *arguments, const char *name, int which) {
    const Problem *problem = &problems[arguments->kernel];
    int64_t first = which == SECOND || problem->direction == BACKWARD_WEIGHT ? problem->shapes[which][0] : -1;
    return take_tensor(arguments, name, problem->types[which], problem->ranks[which], problem->shapes[which], first);
}

static void *take_vector(Arguments *arguments, const char *name, Type type, int64_t size) {
    return take_tensor(arguments, name, type, 1, &size, size);
}

static double take_number(Arguments *arguments, const char *name) {
    const TVMFFIAny *value = arguments->next < arguments->end ? arguments->next++ : NULL;
    if (value && value->type_index == kTVMFFIFloat) return value->v_float64;
    if (value && value->type_index == kTVMFFIInt) return value->v_int64;
    refuse(arguments, name, "a number");
    return 0;
}

static int is_faulty(Arguments *arguments) {
    if (arguments->next < arguments->end) refuse(arguments, "the call", "fewer arguments");
    return *arguments->fault;
}

typedef struct { void *w, *bias; PUBLIC(quant) quant; } Constants;

static Constants take_constants(Arguments *arguments) {
    const Problem *problem = &problems[arguments->kernel];
    Constants taken = {.w = take_operand(arguments, "w", SECOND), .quant.w_count = problem->w_rows};
    taken.bias = take_vector(arguments, "bias", is_quantized(problem) ? (Type){'i', 4} : problem->types[FIRST], problem->channels);
    if (!is_quantized(problem)) return taken;
    taken.quant.x_scale = take_number(arguments, "x_scale");
    taken.quant.x_zero_point = take_number(arguments, "x_zero_point");
    taken.quant.w_scales = take_vector(arguments, "w_scales", (Type){'f', 4}, problem->w_rows);
    taken.quant.w_zero_points = take_vector(arguments, "w_zero_points", (Type){'i', 4}, problem->w_rows);
    taken.quant.y_scale = take_number(arguments, "y_scale");
    taken.quant.y_zero_point = take_number(arguments, "y_zero_point");
    return taken;
}

static void *take_packed(Arguments *arguments) {
    return take_vector(arguments, "packed", (Type){'u', 1}, packed_bytes(arguments->kernel));
}

static void *take_residual(Arguments *arguments) {
    return problems[arguments->kernel].has_residual ? take_operand(arguments, "residual", RESULT) : NULL;
}

static int call_packed_bytes(Arguments *arguments, TVMFFIAny *result) {
    *result = (TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = packed_bytes(arguments->kernel)};
    return is_faulty(arguments);
}

static int call_pack(Arguments *arguments, TVMFFIAny *result) {
    Constants taken = take_constants(arguments);
    void *packed = take_packed(arguments);
    return is_faulty(arguments) ? 1 : pack(arguments->kernel, taken.w, taken.bias, &taken.quant, packed, NULL, 0);
}

static int call_run(Arguments *arguments, TVMFFIAny *result) {
    void *x = take_operand(arguments, "x", FIRST), *packed = take_packed(arguments), *residual = take_residual(arguments);
    void *out = take_operand(arguments, "out", RESULT);
    return is_faulty(arguments) ? 1 : run(arguments->kernel, arguments->batch, NULL, x, packed, residual, out, NULL, 0);
}

static int call_whole(Arguments *arguments, TVMFFIAny *result) {
    int kernel = arguments->kernel;
    void *x = take_operand(arguments, "x", FIRST);
    if (problems[kernel].direction == BACKWARD_WEIGHT) {
        void *dy = take_operand(arguments, "dy", SECOND), *dw = take_operand(arguments, "dw", RESULT);
        return is_faulty(arguments) ? 1 : gradient(kernel, problems[kernel].batch, NULL, x, dy, 1, 0, dw, NULL, NULL, 0);
    }
    Constants taken = take_constants(arguments);
    void *residual = take_residual(arguments), *out = take_operand(arguments, "out", RESULT);
    if (is_faulty(arguments)) return 1;
    void *packed = aligned_alloc(LINE, packed_bytes(kernel));
    int status = packed ? pack(kernel, taken.w, taken.bias, &taken.quant, packed, NULL, 0) : STATUS(NO_MEMORY);
    if (!status) status = run(kernel, arguments->batch, NULL, x, packed, residual, out, NULL, 0);
    free(packed);
    return status;
}

#define TVM_FUNCTION(name, number, call)                                                                      \
    int __tvm_ffi_##name(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) {             \
        Arguments arguments = {number, values, values + count, -1, ""};                                       \
        int status = call(&arguments, result);                                                                \
        if (*arguments.fault) TVMFFIErrorSetRaisedFromCStr("ValueError", arguments.fault);                    \
        else if (status) TVMFFIErrorSetRaisedFromCStr("RuntimeError", PUBLIC(describe)(status));              \
        return status ? -1 : 0;                                                                               \
    }

/* A kernel's call straight from NumPy's objects, whose checks would take Python several microseconds. */
enum { MOST_OPERANDS = 4, MAX_AXES = 6 };

/* The fields that follow the object header in an ndarray, fixed by NumPy's ABI in versions 1 and 2. */
typedef struct {
    char *data;
    int rank;
    intptr_t *shape, *strides;
    void *base, *dtype;
    int flags;
} Array;
enum { CONTIGUOUS = 0x1, ALIGNED = 0x100, WRITEABLE = 0x400 };

typedef struct {
    void *dtype; /* NULL: not an argument of the call; `bound` is used */
    void *bound;
    int64_t row_bytes, rank; /* a row is all but the first axis */
    intptr_t shape[MAX_AXES];
} Operand;

typedef struct {
    Program program;
    void *ndarray_type, *none;
    int64_t header_bytes, most_threads, takes_any_batch, count;
    Operand operands[MOST_OPERANDS]; /* the result is the last of `count` */
    int64_t extents[4];              /* the batch, and x's sizes */
} Call;

static const Array *if_ready(const Call *call, const Operand *expected, const char *object, int flags) {
    void *type = ((void *const *)(object + call->header_bytes))[-1];
    const Array *array = (const Array *)(object + call->header_bytes);
    int ready = type == call->ndarray_type && array->dtype == expected->dtype &&
                (array->flags & flags) == flags && array->rank == expected->rank &&
                !memcmp(array->shape + 1, expected->shape + 1, (expected->rank - 1) * sizeof(intptr_t));
    return ready && (call->takes_any_batch || array->shape[0] == expected->shape[0]) ? array : NULL;
}

/* Runs only if the Python objects are exactly what the kernel takes; all else is left to Python. */
int convsmith_call(const Call *call, const char *first, const char *other, const char *out, int threads) {
    const Operand *result = &call->operands[call->count - 1];
    const Array *to = if_ready(call, result, out, CONTIGUOUS | ALIGNED | WRITEABLE);
    if (!to) return NEEDS_CONVERSION;
    void *data[MOST_OPERANDS];
    int64_t batch = to->shape[0], takes_other = 0;
    data[call->count - 1] = to->data;
    for (int i = 0; i < call->count - 1; i++) {
        const Operand *operand = &call->operands[i];
        data[i] = operand->bound;
        if (!operand->dtype) continue;
        const Array *from = if_ready(call, operand, i ? other : first, CONTIGUOUS | ALIGNED);
        if (!from || (call->takes_any_batch && from->shape[0] != batch)) return NEEDS_CONVERSION;
        if (from->data < to->data + to->shape[0] * result->row_bytes &&
            to->data < from->data + from->shape[0] * operand->row_bytes)
            return NEEDS_CONVERSION;
        data[i] = from->data;
        takes_other |= i;
    }
    if (!takes_other && other != call->none) return NEEDS_CONVERSION;
    if (batch <= result->shape[0] && threads > call->most_threads) threads = call->most_threads;
    const int64_t *own = call->extents, extents[] = {call->takes_any_batch ? batch : own[0], own[1], own[2], own[3]};
    return convsmith_run(&call->program, data, extents, NULL, threads);
}

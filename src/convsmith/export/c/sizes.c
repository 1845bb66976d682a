/* The sizes of a kernel that takes any. They must match convsmith/core/problem.py. */
enum { MOST_EXTENT = 1 << 30 };

static int y_sizes_of(const Problem *problem, int64_t batch, const int64_t *x_sizes, int64_t *y_sizes) {
    int64_t images = batch ? batch : 1, x = images * problem->x_channels, y = images * problem->y_channels;
    for (int i = 0; i < problem->open_axes; i++) {
        const Axis *axis = &problem->axes[i];
        if (x_sizes[i] < 1 || x_sizes[i] > MOST_EXTENT || x > INT32_MAX || y > INT32_MAX) return STATUS(BAD_SIZE);
        int64_t padded = x_sizes[i] + axis->padding;
        if (padded < axis->span || padded > MOST_EXTENT) return STATUS(BAD_SIZE);
        y_sizes[i] = (padded - axis->span) / axis->stride + 1;
        x *= x_sizes[i], y *= y_sizes[i];
    }
    return x > INT32_MAX || y > INT32_MAX ? STATUS(BAD_SIZE) : STATUS(OK);
}

static int output_sizes(int kernel, const int64_t *given, int64_t *result) {
    const Problem *problem = &problems[kernel];
    if (!given || !result) return STATUS(BAD_ARGUMENT);
    if (problem->direction != BACKWARD_DATA) return y_sizes_of(problem, 1, given, result);
    for (int i = 0; i < problem->open_axes; i++) {
        if (given[i] < 1 || given[i] > MOST_EXTENT) return STATUS(BAD_SIZE);
        result[i] = problem->axes[i].size + (given[i] - problem->axes[i].out) * problem->axes[i].stride;
    }
    return y_sizes_of(problem, 1, result, (int64_t[3]){0});
}

/* Puts x's sizes behind the batch in `extents`. */
static int with_sizes(int kernel, const int64_t *x_sizes, int64_t *extents) {
    const Problem *problem = &problems[kernel];
    if (!problem->open_axes) return STATUS(OK);
    if (!x_sizes || extents[0] < 0 || extents[0] > INT32_MAX) return STATUS(BAD_ARGUMENT);
    memcpy(extents + 1, x_sizes, problem->open_axes * sizeof *extents);
    return y_sizes_of(problem, extents[0], x_sizes, (int64_t[3]){0});
}

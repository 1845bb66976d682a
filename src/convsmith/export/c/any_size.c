/* Calling a network that takes any size. Each function works out the sizes anew, in a few microseconds. */
static const Build *own_build(void) { return &builds[chosen < 0 ? 0 : chosen]; }

static int calculate(const PUBLIC(in) *inputs, int64_t *values, int64_t *batch) {
    void *shapes[INPUTS] = {0};
    for (int i = 0; i < INPUTS; i++)
        if (!inputs || !bound(shapes, 0, INPUTS, inputs[i].name, inputs[i].shape)) return STATUS(BAD_ARGUMENT);
    *batch = TAKES_ANY_BATCH ? -1 : 1;
    for (int i = 0; i < INPUTS; i++) {
        int64_t own = tensors[i].has_batch ? *(const int64_t *)shapes[i] : 0;
        if (tensors[i].has_batch && (own < 0 || own > INT32_MAX || (*batch >= 0 && own != *batch))) return STATUS(BAD_SIZE);
        if (tensors[i].has_batch) *batch = own;
    }
    int fault = convsmith_calculate(own_build()->instructions, own_build()->count, (const int64_t *const *)shapes, values);
    return fault == NO_FAULT ? STATUS(OK) : STATUS(BAD_SIZE);
}

int PUBLIC(output_shape)(const PUBLIC(in) *inputs, int number, int64_t *shape) {
    int64_t values[own_build()->count], batch;
    int status = PUBLIC(output)(number) && shape ? calculate(inputs, values, &batch) : STATUS(BAD_ARGUMENT);
    if (status) return status;
    for (int axis = 0; axis < tensors[INPUTS + number].rank; axis++)
        shape[axis] = values[own_build()->shapes[INPUTS + number][axis]];
    if (tensors[INPUTS + number].has_batch) shape[0] = shape[0] / own_build()->run.batch * batch;
    return STATUS(OK);
}

size_t PUBLIC(workspace_bytes)(const PUBLIC(in) *inputs, int threads) {
    int64_t values[own_build()->count], batch;
    if (calculate(inputs, values, &batch)) return 0;
    Steps sized = own_build()->run;
    sized.arena_bytes = values[sized.arena_bytes];
    return steps_bytes(&sized, thread_count(threads)) + LINE;
}

int PUBLIC(run)(const PUBLIC(network) *network, const PUBLIC(in) *inputs, const PUBLIC(out) *outputs, void *workspace,
                int threads) {
    int32_t failures[CHECKS + 1] = {0};
    void *places[INPUTS + OUTPUTS + 1] = {[INPUTS + OUTPUTS] = failures};
    int64_t values[own_build()->count], batch;
    int status = refusal(network && are_bound(places, inputs, outputs), threads);
    if (!status) status = calculate(inputs, values, &batch);
    if (status) return status;
    status = convsmith_run_sized(&own_build()->run, values, convsmith_weights, network->packed, places, batch,
                                 aligned(workspace), thread_count(threads), NULL);
    return outcome(status, failures);
}

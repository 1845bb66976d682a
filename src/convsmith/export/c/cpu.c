/* The functions behind a CPU export's header. `builds` holds a row of kernels for each of `targets`. */
enum { KERNELS = sizeof problems / sizeof *problems };

static const Build *build_of(int kernel) { return &builds[(chosen < 0 ? 0 : chosen) * KERNELS + kernel]; }

static size_t packed_bytes(int kernel) { return build_of(kernel)->packed_bytes; }

/* With room to align it, and for the parameters behind what pack needs. */
static size_t workspace_bytes(int kernel, int threads) {
    const Build *build = build_of(kernel);
    threads = thread_count(threads);
    size_t most = bytes_for(&build->pack, threads) + parameter_bytes(&problems[kernel]);
    if (most < bytes_for(&build->run, threads)) most = bytes_for(&build->run, threads);
    if (most < bytes_for(&build->bias, threads)) most = bytes_for(&build->bias, threads);
    return most + LINE;
}

static int execute(const Program *program, const int64_t *extents, const void **operands, void *workspace, int threads) {
    int failed = convsmith_run(program, (void **)operands, extents, aligned(workspace), thread_count(threads));
    return failed ? STATUS(NO_MEMORY) : STATUS(OK);
}

static int pack(int kernel, const void *w, const void *bias, const PUBLIC(quant) *quant, void *packed,
                void *workspace, int threads) {
    int status = refusal(w && packed, threads);
    if (status) return status;
    const Program *program = &build_of(kernel)->pack;
    char *parameters = workspace ? aligned(workspace) + bytes_for(program, thread_count(threads))
                                 : malloc(parameter_bytes(&problems[kernel]));
    status = parameters ? write_parameters(&problems[kernel], bias, quant, parameters) : STATUS(NO_MEMORY);
    if (!status) status = execute(program, (int64_t[]){1}, (const void *[]){w, parameters, packed}, workspace, threads);
    if (!workspace) free(parameters);
    return status;
}

static int run(int kernel, int64_t batch, const int64_t *x_sizes, const void *first, const void *packed,
               const void *residual, void *out, void *workspace, int threads) {
    const void *operands[] = {first, packed, problems[kernel].has_residual ? residual : out, out};
    int64_t extents[4] = {batch};
    int status = refusal(!batch || (batch > 0 && batch <= INT32_MAX && first && packed && operands[2] && out), threads);
    if (!status) status = with_sizes(kernel, x_sizes, extents);
    return status || !batch ? status : execute(&build_of(kernel)->run, extents, operands, workspace, threads);
}

static int gradient(int kernel, int64_t batch, const int64_t *x_sizes, const void *x, const void *dy, float alpha,
                    float beta, void *dw, void *db, void *workspace, int threads) {
    const Build *build = build_of(kernel);
    float factors[] = {alpha, beta};
    int64_t extents[4] = {batch};
    int takes_batch = problems[kernel].open_axes || batch == problems[kernel].batch;
    int status = refusal(takes_batch && (!batch || (x && dy)) && dw, threads);
    if (!status) status = with_sizes(kernel, x_sizes, extents);
    if (!status) status = execute(&build->run, extents, (const void *[]){x, dy, factors, dw}, workspace, threads);
    if (status || !db) return status;
    return execute(&build->bias, extents, (const void *[]){x, dy, factors, db}, workspace, threads);
}

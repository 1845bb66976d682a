/* The functions behind a CPU export's header. `builds` holds a row of kernels for each of `targets`. */
enum { KERNELS = sizeof problems / sizeof *problems, TARGETS = sizeof targets / sizeof *targets };
enum { MOST_THREADS = 1024, LINE = 64 };

static int chosen = -1;

/* Before the program's own constructors, which may already call us. */
__attribute__((constructor(101))) static void choose_target(void) {
    for (int target = TARGETS - 1; target >= 0; target--)
        if (!(targets[target].needs & ~cpu_features())) chosen = target;
}

const char *PUBLIC(target)(void) { return chosen < 0 ? NULL : targets[chosen].name; }

static const Build *build_of(int kernel) { return &builds[(chosen < 0 ? 0 : chosen) * KERNELS + kernel]; }

static int thread_count(int threads) {
#ifdef _OPENMP
    if (!threads) return omp_get_max_threads() < MOST_THREADS ? omp_get_max_threads() : MOST_THREADS;
#endif
    return threads > 0 ? threads : 1;
}

static size_t bytes_for(const Program *program, int threads) {
    return program->shared_bytes + program->thread_bytes * thread_count(threads);
}

static size_t packed_bytes(int kernel) { return build_of(kernel)->packed_bytes; }

/* With room to align it, and for the parameters behind what pack needs. */
static size_t workspace_bytes(int kernel, int threads) {
    const Build *build = build_of(kernel);
    size_t most = bytes_for(&build->pack, threads) + parameter_bytes(&problems[kernel]);
    if (most < bytes_for(&build->run, threads)) most = bytes_for(&build->run, threads);
    if (most < bytes_for(&build->bias, threads)) most = bytes_for(&build->bias, threads);
    return most + LINE;
}

static char *aligned(void *workspace) { return workspace ? (char *)workspace + -(uintptr_t)workspace % LINE : NULL; }

static int refusal(int is_valid, int threads) {
    if (chosen < 0) return STATUS(UNSUPPORTED);
    return is_valid && threads >= 0 && threads <= MOST_THREADS ? STATUS(OK) : STATUS(BAD_ARGUMENT);
}

static int execute(Program program, int64_t batch, const void *first, const void *second, const void *extra,
                   void *out, void *workspace, int threads) {
    void *data[] = {(void *)first, (void *)second, (void *)extra, out};
    program.batch = batch;
    return convsmith_run(&program, data, aligned(workspace), thread_count(threads)) ? STATUS(NO_MEMORY) : STATUS(OK);
}

static int pack(int kernel, const void *w, const void *bias, const PUBLIC(quant) *quant, void *packed,
                void *workspace, int threads) {
    int status = refusal(w && packed, threads);
    if (status) return status;
    const Program *program = &build_of(kernel)->pack;
    char *parameters = workspace ? aligned(workspace) + bytes_for(program, threads)
                                 : malloc(parameter_bytes(&problems[kernel]));
    status = parameters ? write_parameters(&problems[kernel], bias, quant, parameters) : STATUS(NO_MEMORY);
    if (!status) status = execute(*program, 1, w, parameters, NULL, packed, workspace, threads);
    if (!workspace) free(parameters);
    return status;
}

static int run(int kernel, int64_t batch, const void *first, const void *packed, const void *residual, void *out,
               void *workspace, int threads) {
    int has_operands = first && packed && out && (residual || !problems[kernel].has_residual);
    int status = refusal(!batch || (batch > 0 && batch <= INT32_MAX && has_operands), threads);
    if (status || !batch) return status;
    return execute(build_of(kernel)->run, batch, first, packed, residual, out, workspace, threads);
}

static int gradient(int kernel, int64_t batch, const void *x, const void *dy, float alpha, float beta, void *dw,
                    void *db, void *workspace, int threads) {
    float factors[] = {alpha, beta};
    int status = refusal(batch == problems[kernel].batch && (!batch || (x && dy)) && dw, threads);
    if (!status) status = execute(build_of(kernel)->run, batch, x, dy, factors, dw, workspace, threads);
    if (!status && db) status = execute(build_of(kernel)->bias, batch, x, dy, factors, db, workspace, threads);
    return status;
}

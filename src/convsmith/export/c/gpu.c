/* The functions behind a GPU export's header, over the driver_ functions of opencl.c or cuda.c. */
enum { KERNELS = sizeof problems / sizeof *problems };

struct PUBLIC(device) {
    Driver driver;
    void *programs[KERNELS]; /* loaded on first use */
    void *factors;           /* a weight gradient's alpha and beta */
    float held[2];           /* what it holds */
};
typedef PUBLIC(device) Device;

static int outcome(int failed) { return failed ? STATUS(DEVICE_ERROR) : STATUS(OK); }

int PUBLIC(open)(void *queue, Device **device) {
    if (!device) return STATUS(BAD_ARGUMENT);
    if (!(*device = calloc(1, sizeof **device))) return STATUS(NO_MEMORY);
    if (!driver_open(&(*device)->driver, queue)) return STATUS(OK);
    free(*device);
    *device = NULL;
    return STATUS(UNSUPPORTED);
}

void PUBLIC(close)(Device *device) {
    if (!device) return;
    PUBLIC(free)(device, device->factors);
    driver_finish(&device->driver);
    for (int kernel = 0; kernel < KERNELS; kernel++)
        if (device->programs[kernel]) driver_unload(&device->driver, device->programs[kernel]);
    driver_close(&device->driver);
    free(device);
}

int PUBLIC(allocate)(Device *device, size_t bytes, void **memory) {
    if (!device || !memory) return STATUS(BAD_ARGUMENT);
    return driver_allocate(&device->driver, bytes ? bytes : 1, memory) ? STATUS(NO_MEMORY) : STATUS(OK);
}

void PUBLIC(free)(Device *device, void *memory) {
    if (!device || !memory) return;
    driver_finish(&device->driver);
    driver_free(&device->driver, memory);
}

int PUBLIC(upload)(Device *device, void *memory, const void *host, size_t bytes) {
    if (!device || !memory || !host) return STATUS(BAD_ARGUMENT);
    return outcome(bytes && driver_upload(&device->driver, memory, host, bytes));
}

int PUBLIC(download)(Device *device, void *host, void *memory, size_t bytes) {
    if (!device || !memory || !host) return STATUS(BAD_ARGUMENT);
    return outcome(bytes && driver_download(&device->driver, host, memory, bytes));
}

static size_t packed_bytes(int kernel) { return builds[kernel].packed_bytes; }

static size_t workspace_bytes(int kernel) {
    size_t run = builds[kernel].run.shared_bytes, bias = builds[kernel].bias.shared_bytes;
    return run > bias ? run : bias;
}

static int execute(Device *device, int kernel, const Plan *plan, void **operands) {
    for (const Launch *launch = plan->launches; launch < plan->launches + plan->count; launch++)
        for (int i = 0; i < launch->count; i++) {
            void *memory = operands[launch->arguments[i].operand];
            if (!memory || !driver_takes(memory)) return STATUS(BAD_ARGUMENT);
        }
    void **program = &device->programs[kernel];
    int failed = !*program && driver_load(&device->driver, builds[kernel].code, program);
    for (int i = 0; !failed && i < plan->count; i++)
        failed = driver_launch(&device->driver, *program, &plan->launches[i], operands);
    return outcome(failed);
}

static int pack(int kernel, const void *w, const void *bias, const PUBLIC(quant) *quant, void *packed, Device *device) {
    const Problem *problem = &problems[kernel];
    void *parameters = malloc(parameter_bytes(problem)), *operands[OPERANDS] = {[2] = packed};
    int status = parameters ? write_parameters(problem, bias, quant, parameters) : STATUS(NO_MEMORY);
    if (!status) status = PUBLIC(allocate)(device, problem->w_bytes, &operands[0]);
    if (!status) status = PUBLIC(allocate)(device, parameter_bytes(problem), &operands[1]);
    if (!status) status = PUBLIC(allocate)(device, builds[kernel].pack.shared_bytes, &operands[3]);
    if (!status) status = PUBLIC(upload)(device, operands[0], w, problem->w_bytes);
    if (!status) status = PUBLIC(upload)(device, operands[1], parameters, parameter_bytes(problem));
    if (!status) status = execute(device, kernel, &builds[kernel].pack, operands);
    if (!status) status = outcome(driver_finish(&device->driver));
    for (int i = 0; i < OPERANDS; i++)
        if (i != 2) PUBLIC(free)(device, operands[i]);
    free(parameters);
    return status;
}

static int run(int kernel, int64_t batch, void *first, void *packed, void *residual, void *out, void *workspace,
               Device *device) {
    if (!device || batch != problems[kernel].batch) return STATUS(BAD_ARGUMENT);
    void *plain[] = {first, packed, out, workspace}, *with_residual[] = {first, packed, residual, out, workspace};
    void **operands = problems[kernel].has_residual ? with_residual : plain;
    return batch ? execute(device, kernel, &builds[kernel].run, operands) : STATUS(OK);
}

static int gradient(int kernel, int64_t batch, void *x, void *dy, float alpha, float beta, void *dw, void *db,
                    void *workspace, Device *device) {
    if (!device || batch != problems[kernel].batch) return STATUS(BAD_ARGUMENT);
    float factors[] = {alpha, beta};
    int is_held = device->factors && !memcmp(factors, device->held, sizeof factors), status = STATUS(OK);
    if (!device->factors) status = PUBLIC(allocate)(device, sizeof factors, &device->factors);
    if (!status && !is_held) status = PUBLIC(upload)(device, device->factors, factors, sizeof factors);
    if (status) return status;
    memcpy(device->held, factors, sizeof factors);
    status = execute(device, kernel, &builds[kernel].run, (void *[]){x, dy, device->factors, dw, workspace});
    if (status || !db) return status;
    return execute(device, kernel, &builds[kernel].bias, (void *[]){x, dy, device->factors, db, workspace});
}

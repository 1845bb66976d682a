/* The functions behind a GPU export's header, over the driver_ functions of opencl.c or cuda.c. */
enum { KERNELS = sizeof problems / sizeof *problems };

struct PUBLIC(device) {
    Driver driver;
    Loaded loaded[KERNELS]; /* on first use */
    void *factors;          /* a weight gradient's alpha and beta */
};
typedef PUBLIC(device) Device;

static int outcome(int failed) { return failed ? STATUS(DEVICE_ERROR) : STATUS(OK); }

int PUBLIC(open)(void *queue, Device **device) {
    if (!device) return STATUS(BAD_ARGUMENT);
    if (!(*device = calloc(1, sizeof **device))) return STATUS(NO_MEMORY);
    Driver *driver = &(*device)->driver;
    int status = driver_open(driver, queue) ? STATUS(UNSUPPORTED) : PUBLIC(allocate)(*device, 2 * sizeof(float), &(*device)->factors);
    if (!status) return status;
    if (status != STATUS(UNSUPPORTED)) driver_close(driver);
    free(*device);
    *device = NULL;
    return status;
}

void PUBLIC(close)(Device *device) {
    if (!device) return;
    PUBLIC(free)(device, device->factors);
    driver_finish(&device->driver);
    for (int kernel = 0; kernel < KERNELS; kernel++)
        if (device->loaded[kernel].program) driver_unload(&device->driver, device->loaded[kernel].program);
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

static int has_room_for(Driver *driver, void *program, const Plan *plan) {
    for (int i = 0; i < plan->count; i++)
        if (!driver_fits(driver, program, &plan->launches[i])) return 0;
    return 1;
}

/* NULL if the device can't run the kernel. */
static const Loaded *load(Device *device, int kernel) {
    Driver *driver = &device->driver;
    const Build *build = &builds[kernel];
    Loaded *loaded = &device->loaded[kernel];
    if (!loaded->program && driver_load(driver, build->code, &loaded->program)) return NULL;
    Loaded ways[] = {{loaded->program, &build->run, &build->pack, &build->bias},
                     {loaded->program, &build->run_spare, &build->pack_spare, &build->bias_spare}};
    for (Loaded *way = ways; !loaded->run && way < ways + 2; way++)
        if (way->run->count && has_room_for(driver, way->program, way->run) &&
            has_room_for(driver, way->program, way->pack) && has_room_for(driver, way->program, way->bias))
            *loaded = *way;
    return loaded->run ? loaded : NULL;
}

static int execute(Device *device, const Loaded *loaded, const Plan *plan, void **operands) {
    for (const Launch *launch = plan->launches; launch < plan->launches + plan->count; launch++)
        for (int i = 0; i < launch->count; i++) {
            void *memory = operands[launch->arguments[i].operand];
            if (!memory || !driver_takes(memory)) return STATUS(BAD_ARGUMENT);
        }
    int failed = 0;
    for (int i = 0; !failed && i < plan->count; i++)
        failed = driver_launch(&device->driver, loaded->program, &plan->launches[i], operands);
    return outcome(failed);
}

static int pack(int kernel, const void *w, const void *bias, const PUBLIC(quant) *quant, void *packed, Device *device) {
    if (!device) return STATUS(BAD_ARGUMENT);
    const Problem *problem = &problems[kernel];
    const Loaded *loaded = load(device, kernel);
    if (!loaded) return STATUS(DEVICE_ERROR);
    void *parameters = malloc(parameter_bytes(problem)), *operands[OPERANDS] = {[2] = packed};
    int status = parameters ? write_parameters(problem, bias, quant, parameters) : STATUS(NO_MEMORY);
    if (!status) status = PUBLIC(allocate)(device, problem->w_bytes, &operands[0]);
    if (!status) status = PUBLIC(allocate)(device, parameter_bytes(problem), &operands[1]);
    if (!status) status = PUBLIC(allocate)(device, loaded->pack->shared_bytes, &operands[3]);
    if (!status) status = PUBLIC(upload)(device, operands[0], w, problem->w_bytes);
    if (!status) status = PUBLIC(upload)(device, operands[1], parameters, parameter_bytes(problem));
    if (!status) status = execute(device, loaded, loaded->pack, operands);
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
    if (!batch) return STATUS(OK);
    const Loaded *loaded = load(device, kernel);
    return loaded ? execute(device, loaded, loaded->run, operands) : STATUS(DEVICE_ERROR);
}

static int gradient(int kernel, int64_t batch, void *x, void *dy, float alpha, float beta, void *dw, void *db,
                    void *workspace, Device *device) {
    if (!device || batch != problems[kernel].batch) return STATUS(BAD_ARGUMENT);
    const Loaded *loaded = load(device, kernel);
    if (!loaded || driver_set(&device->driver, device->factors, 0, alpha) || driver_set(&device->driver, device->factors, 1, beta))
        return STATUS(DEVICE_ERROR);
    int status = execute(device, loaded, loaded->run, (void *[]){x, dy, device->factors, dw, workspace});
    if (status || !db) return status;
    return execute(device, loaded, loaded->bias, (void *[]){x, dy, device->factors, db, workspace});
}

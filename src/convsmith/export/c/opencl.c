/* OpenCL 1.2, without its headers. Each function returns 0 if it worked. */
enum {
    DEVICE_TYPE_GPU = 4, QUEUE_CONTEXT = 0x1090, QUEUE_DEVICE, QUEUE_PROPERTIES = 0x1093, OUT_OF_ORDER = 1,
    MEM_READ_WRITE = 1, MEM_READ_ONLY = 4, MEM_SIZE = 0x1102, MEM_IMAGE1D_BUFFER = 0x10F6,
    ORDER_RGBA = 0x10B5, CHANNEL_HALF = 0x10DD, CHANNEL_FLOAT, MOST_PLATFORMS = 16,
    DEVICE_IMAGE_MAX_BUFFER_SIZE = 0x1040, KERNEL_WORK_GROUP_SIZE = 0x11B0,
};

typedef struct { uint32_t type; size_t width, unused[5]; uint32_t levels, samples; void *buffer; } ImageDescription;
typedef int (*Query)(void *, uint32_t, size_t, void *, size_t *);
typedef int (*Copy)(void *, void *, uint32_t, size_t, size_t, const void *, uint32_t, void *, void *);

typedef struct {
    void *library, *context, *device, *queue;
    int is_own;
    int (*clGetPlatformIDs)(uint32_t, void **, uint32_t *);
    int (*clGetDeviceIDs)(void *, uint64_t, uint32_t, void **, uint32_t *);
    void *(*clCreateContext)(void *, uint32_t, void **, void *, void *, int *);
    void *(*clCreateCommandQueue)(void *, void *, uint64_t, int *);
    void *(*clCreateBuffer)(void *, uint64_t, size_t, void *, int *);
    void *(*clCreateImage)(void *, uint64_t, const uint32_t *, const ImageDescription *, void *, int *);
    void *(*clCreateProgramWithSource)(void *, uint32_t, const char **, size_t *, int *);
    void *(*clCreateKernel)(void *, const char *, int *);
    int (*clBuildProgram)(void *, uint32_t, void **, const char *, void *, void *);
    int (*clSetKernelArg)(void *, uint32_t, size_t, const void *);
    int (*clEnqueueNDRangeKernel)(void *, void *, uint32_t, void *, const size_t *, const size_t *, uint32_t, void *, void *);
    int (*clEnqueueFillBuffer)(void *, void *, const void *, size_t, size_t, size_t, uint32_t, void *, void *);
    int (*clGetKernelWorkGroupInfo)(void *, void *, uint32_t, size_t, void *, size_t *);
    Query clGetCommandQueueInfo, clGetMemObjectInfo, clGetDeviceInfo;
    Copy clEnqueueWriteBuffer, clEnqueueReadBuffer;
    int (*clFinish)(void *), (*clReleaseMemObject)(void *), (*clReleaseKernel)(void *), (*clReleaseProgram)(void *);
    int (*clReleaseCommandQueue)(void *), (*clReleaseContext)(void *);
} Driver;

static int find_device(Driver *driver, uint64_t type) {
    void *platforms[MOST_PLATFORMS];
    uint32_t count = 0;
    if (driver->clGetPlatformIDs(MOST_PLATFORMS, platforms, &count)) return 1;
    for (uint32_t i = 0; i < count && i < MOST_PLATFORMS; i++)
        if (!driver->clGetDeviceIDs(platforms[i], type, 1, &driver->device, NULL)) return 0;
    return 1;
}

static int driver_open(Driver *driver, void *queue) {
    int is_whole = (driver->library = dlopen("libOpenCL.so.1", RTLD_NOW)) FIND(clGetPlatformIDs)
        FIND(clGetDeviceIDs) FIND(clCreateContext) FIND(clCreateCommandQueue) FIND(clCreateBuffer)
        FIND(clCreateImage) FIND(clCreateProgramWithSource) FIND(clCreateKernel) FIND(clBuildProgram)
        FIND(clSetKernelArg) FIND(clEnqueueNDRangeKernel) FIND(clGetCommandQueueInfo) FIND(clGetMemObjectInfo)
        FIND(clEnqueueWriteBuffer) FIND(clEnqueueReadBuffer) FIND(clFinish) FIND(clReleaseMemObject)
        FIND(clReleaseKernel) FIND(clReleaseProgram) FIND(clReleaseCommandQueue) FIND(clReleaseContext)
        FIND(clEnqueueFillBuffer) FIND(clGetKernelWorkGroupInfo) FIND(clGetDeviceInfo);
    uint64_t properties;
    if (!is_whole) return 1;
    if ((driver->queue = queue))
        return driver->clGetCommandQueueInfo(queue, QUEUE_CONTEXT, sizeof(void *), &driver->context, NULL) ||
               driver->clGetCommandQueueInfo(queue, QUEUE_DEVICE, sizeof(void *), &driver->device, NULL) ||
               driver->clGetCommandQueueInfo(queue, QUEUE_PROPERTIES, sizeof properties, &properties, NULL) ||
               properties & OUT_OF_ORDER;
    if (find_device(driver, DEVICE_TYPE_GPU) && find_device(driver, UINT32_MAX)) return 1;
    if (!(driver->context = driver->clCreateContext(NULL, 1, &driver->device, NULL, NULL, NULL))) return 1;
    driver->is_own = 1;
    if (!(driver->queue = driver->clCreateCommandQueue(driver->context, driver->device, 0, NULL)))
        driver->clReleaseContext(driver->context);
    return !driver->queue;
}

static void driver_close(Driver *driver) {
    if (!driver->is_own) return;
    driver->clReleaseCommandQueue(driver->queue);
    driver->clReleaseContext(driver->context);
}

static int driver_finish(Driver *driver) { return driver->clFinish(driver->queue); }
static int driver_free(Driver *driver, void *memory) { return driver->clReleaseMemObject(memory); }
static int driver_unload(Driver *driver, void *program) { return driver->clReleaseProgram(program); }

static int driver_allocate(Driver *driver, size_t bytes, void **memory) {
    return !(*memory = driver->clCreateBuffer(driver->context, MEM_READ_WRITE, bytes, NULL, NULL));
}

static int driver_upload(Driver *driver, void *memory, const void *host, size_t bytes) {
    return driver->clEnqueueWriteBuffer(driver->queue, memory, 1, 0, bytes, host, 0, NULL, NULL);
}

static int driver_download(Driver *driver, void *host, void *memory, size_t bytes) {
    return driver->clEnqueueReadBuffer(driver->queue, memory, 1, 0, bytes, host, 0, NULL, NULL);
}

static int driver_set(Driver *driver, void *memory, size_t index, float value) {
    return driver->clEnqueueFillBuffer(driver->queue, memory, &value, sizeof value, index * sizeof value, sizeof value, 0, NULL, NULL);
}

static int driver_load(Driver *driver, const char *code, void **loaded) {
    void *program = driver->clCreateProgramWithSource(driver->context, 1, &code, NULL, NULL);
    if (program && !driver->clBuildProgram(program, 1, &driver->device, "", NULL, NULL)) *loaded = program;
    else if (program) driver_unload(driver, program);
    return !*loaded;
}

static int driver_fits(Driver *driver, void *program, const Launch *launch) {
    size_t most = 0;
    void *kernel = driver->clCreateKernel(program, launch->symbol, NULL);
    if (!kernel) return 0;
    driver->clGetKernelWorkGroupInfo(kernel, driver->device, KERNEL_WORK_GROUP_SIZE, sizeof most, &most, NULL);
    driver->clReleaseKernel(kernel);
    return launch->block[0] * launch->block[1] * launch->block[2] <= most;
}

static int driver_takes(void *memory) { return (void)memory, 1; }

/* A view of the buffer, so nothing is copied. The buffer may be longer than the device allows an image. */
static void *image_of(Driver *driver, void *buffer, int channel_bytes, size_t needed) {
    uint32_t format[] = {ORDER_RGBA, channel_bytes == 4 ? CHANNEL_FLOAT : CHANNEL_HALF};
    ImageDescription description = {.type = MEM_IMAGE1D_BUFFER, .buffer = buffer};
    size_t bytes, widest;
    if (driver->clGetMemObjectInfo(buffer, MEM_SIZE, sizeof bytes, &bytes, NULL) ||
        driver->clGetDeviceInfo(driver->device, DEVICE_IMAGE_MAX_BUFFER_SIZE, sizeof widest, &widest, NULL) ||
        widest < needed)
        return NULL;
    description.width = bytes / (4 * channel_bytes) < widest ? bytes / (4 * channel_bytes) : widest;
    return driver->clCreateImage(driver->context, MEM_READ_ONLY, format, &description, NULL, NULL);
}

static int driver_launch(Driver *driver, void *program, const Launch *launch, void **operands) {
    void *kernel = driver->clCreateKernel(program, launch->symbol, NULL), *image = NULL;
    int failed = !kernel;
    for (int i = 0; !failed && i < launch->count; i++) {
        void *memory = operands[launch->arguments[i].operand];
        if (launch->arguments[i].image_bytes)
            memory = image = image_of(driver, memory, launch->arguments[i].image_bytes, launch->arguments[i].pixels);
        failed = !memory || driver->clSetKernelArg(kernel, i, sizeof memory, &memory);
    }
    size_t items[] = {launch->grid * launch->block[0], launch->block[1], launch->block[2]};
    failed = failed || driver->clEnqueueNDRangeKernel(driver->queue, kernel, 3, NULL, items, launch->block, 0, NULL, NULL);
    if (image) driver_free(driver, image);
    if (kernel) driver->clReleaseKernel(kernel);
    return failed;
}

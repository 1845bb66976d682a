/* A stand-in for libcuda.so.1. A "fat binary" is the path of a library that was built with emulator.h. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_IMAGE = 200, INVALID_CONTEXT, NOT_FOUND = 500, LAUNCH_FAILED = 719 };
enum { PAGE = 4096 };
typedef struct { unsigned x, y, z; } Size;
typedef struct {
    void *kernel;
    int arguments;
    const char *(*emulate)(void *, void **, unsigned, Size, int);
} Function;

/* The tests read and set these. */
int backwards, capability = 90, next_launch_fails, launches, copies, live_allocations;
void *last_stream, *last_arguments[5];
unsigned last_sizes[6];

static _Thread_local int contexts;
#define IN_CONTEXT if (!contexts) return INVALID_CONTEXT

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { *device = 0; return ordinal ? INVALID_VALUE : SUCCESS; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Test double"); return SUCCESS; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &capability; return SUCCESS; }
int cuDevicePrimaryCtxRelease_v2(int device) { return live_allocations ? abort(), INVALID_VALUE : SUCCESS; }
int cuCtxGetCurrent(void **context) { *context = contexts ? &capability : NULL; return SUCCESS; }
int cuCtxPushCurrent_v2(void *context) { contexts++; return context == &capability ? SUCCESS : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **context) { IN_CONTEXT; contexts--; return SUCCESS; }
int cuCtxSynchronize(void) { IN_CONTEXT; return SUCCESS; }
int cuStreamSynchronize(void *stream) { IN_CONTEXT; return SUCCESS; }

int cuGetErrorName(int status, const char **name) {
    *name = status == LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : status == INVALID_IMAGE ? "CUDA_ERROR_INVALID_IMAGE" : NULL;
    return *name ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 16 ? 4 : attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : -1;
    return *value < 0 ? INVALID_VALUE : SUCCESS;
}

/* Memory starts as NaNs, is aligned no better than we ask of callers, and ends at a page that faults. */
int cuMemAlloc_v2(char **address, size_t size) {
    IN_CONTEXT;
    size_t used = (size + 15) & ~(size_t)15, mapped = (used + 16 + PAGE - 1) / PAGE * PAGE;
    char *start = mmap(NULL, mapped + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!size || start == MAP_FAILED) return size ? OUT_OF_MEMORY : INVALID_VALUE;
    mprotect(start + mapped, PAGE, PROT_NONE);
    *address = (char *)memset(start, 0xff, mapped) + mapped - used;
    ((size_t *)*address)[-1] = mapped;
    live_allocations++;
    return SUCCESS;
}

int cuMemFree_v2(char *address) {
    IN_CONTEXT;
    live_allocations--;
    return munmap((void *)((uintptr_t)(address - 16) / PAGE * PAGE), ((size_t *)address)[-1] + PAGE);
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size, void *stream) {
    IN_CONTEXT;
    copies++;
    memcpy(to, from, size);
    return SUCCESS;
}
int cuMemcpyDtoHAsync_v2(void *, const void *, size_t, void *) __attribute__((alias("cuMemcpyHtoDAsync_v2")));

int cuModuleLoadData(void **module, const char *image) {
    IN_CONTEXT;
    return (*module = dlopen(image, RTLD_NOW)) ? SUCCESS : INVALID_IMAGE;
}
int cuModuleUnload(void *module) { IN_CONTEXT; return dlclose(module); }

int cuModuleGetFunction(Function **function, void *module, const char *name) {
    IN_CONTEXT;
    char count[256];
    snprintf(count, sizeof count, "%s_arguments", name);
    if (!dlsym(module, name)) return NOT_FOUND;
    *function = malloc(sizeof **function);
    **function = (Function){dlsym(module, name), *(int *)dlsym(module, count), dlsym(module, "emulate")};
    return SUCCESS;
}

int cuLaunchKernel(Function *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned x, unsigned y,
                   unsigned z, unsigned dynamic_bytes, void *stream, void ***parameters, void **extra) {
    IN_CONTEXT;
    if (next_launch_fails) return next_launch_fails = 0, LAUNCH_FAILED;
    if (!grid_x || grid_y * grid_z != 1 || !(x * y * z) || x * y * z > 1024 || z > 64 || dynamic_bytes || extra) return INVALID_VALUE;
    for (int i = 0; i < function->arguments; i++) last_arguments[i] = *parameters[i];
    memcpy(last_sizes, (unsigned[]){grid_x, grid_y, grid_z, x, y, z}, sizeof last_sizes);
    launches++, last_stream = stream;
    const char *fault = function->emulate(function->kernel, last_arguments, grid_x, (Size){x, y, z}, backwards);
    if (fault) fprintf(stderr, "%s\n", fault);
    return fault ? LAUNCH_FAILED : SUCCESS;
}

int cuEventCreate(struct timespec **event, unsigned flags) { IN_CONTEXT; *event = malloc(sizeof **event); return SUCCESS; }
int cuEventRecord(struct timespec *event, void *stream) { IN_CONTEXT; return clock_gettime(CLOCK_MONOTONIC, event); }
int cuEventSynchronize(struct timespec *event) { IN_CONTEXT; return SUCCESS; }
int cuEventDestroy_v2(struct timespec *event) { free(event); return SUCCESS; }
int cuEventElapsedTime(float *milliseconds, struct timespec *start, struct timespec *end) {
    *milliseconds = (end->tv_sec - start->tv_sec) * 1e3 + (end->tv_nsec - start->tv_nsec) * 1e-6;
    return SUCCESS;
}

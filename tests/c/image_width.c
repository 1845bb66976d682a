/* Prints the width of the image that opencl.c makes of a buffer, on a device that allows 100 pixels. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "plan.c"
#include "opencl.c"

static int size_of(void *buffer, uint32_t name, size_t size, void *value, size_t *given) { return *(size_t *)value = *(size_t *)buffer, 0; }
static int widest(void *device, uint32_t name, size_t size, void *value, size_t *given) { return *(size_t *)value = 100, name != 0x1040; }
static void *create(void *context, uint64_t flags, const uint32_t *format, const ImageDescription *image, void *host, int *status) {
    return (void *)image->width;
}

int main(int count, char **words) {
    Driver driver = {.clGetMemObjectInfo = size_of, .clGetDeviceInfo = widest, .clCreateImage = create};
    size_t bytes = 16 * atoi(words[1]);
    printf("%zu", (size_t)image_of(&driver, &bytes, 4, atoi(words[2])));
}

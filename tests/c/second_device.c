/* Packs on a stream of the double's second GPU, and prints where the launch went. */
#include <dlfcn.h>
#include <stdio.h>

#include "kernels.h"

int main(void) {
    static float w[1 << 12];
    kernels_device *device;
    void *packed;
    if (kernels_open((void *)0x2222, &device) || kernels_allocate(device, kernels_layer_packed_bytes(), &packed)) return 1;
    if (kernels_layer_pack(device, w, NULL, packed)) return 2;
    printf("%d", *(int *)dlsym(dlopen("libcuda.so.1", RTLD_NOW), "last_device"));
}

/* Prints the mean seconds of a call of the exported kernel "layer", on the number of threads given. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "kernels.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(int count, char **words) {
    static float x[KERNELS_LAYER_X_ELEMENTS], w[KERNELS_LAYER_W_ELEMENTS], y[KERNELS_LAYER_Y_ELEMENTS];
    int threads = count > 1 ? atoi(words[1]) : 0, calls = 0;
    void *packed = malloc(kernels_layer_packed_bytes());
    int status = kernels_layer_pack(w, NULL, packed, NULL, threads);
    double start = now();
    for (; !status && now() - start < 0.3; calls++) status = kernels_layer_run(1, x, packed, y, NULL, threads);
    printf("%g\n", (now() - start) / calls);
    return status;
}

/* Loads an export again and again, and calls it from several threads and from forked children. */
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels.h"

static __typeof__(kernels_layer_run) *run;
static float ones[KERNELS_LAYER_X_ELEMENTS], packed[1 << 14];

static void *call(void *unused) {
    for (int round = 0; round < 200; round++) {
        float y[KERNELS_LAYER_Y_ELEMENTS] = {0};
        assert(!run(1, ones, packed, y, NULL, 1 + round % 4));
        for (int i = 0; i < KERNELS_LAYER_Y_ELEMENTS; i++) assert(y[i] == 72);
    }
    return unused;
}

static int threads_alive(void) {
    DIR *folder = opendir("/proc/self/task");
    int count = -2;
    while (readdir(folder)) count++;
    closedir(folder);
    return count;
}

int main(int count, char **words) {
    for (int i = 0; i < KERNELS_LAYER_X_ELEMENTS; i++) ones[i] = 1;
    for (int round = 0; round < 5; round++) {
        void *library = dlopen(words[1], RTLD_NOW);
        __typeof__(kernels_layer_pack) *pack = dlsym(library, "kernels_layer_pack");
        run = dlsym(library, "kernels_layer_run");
        assert(!pack(ones, NULL, packed, NULL, 0));
        pthread_t callers[3];
        for (int i = 0; i < 3; i++) pthread_create(&callers[i], NULL, call, NULL);
        call(NULL);
        int status, child = fork(); /* while the others may be in a call */
        if (!child) exit(call(NULL) || threads_alive() < 2);
        assert(waitpid(child, &status, 0) == child && !status);
        for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
        dlclose(library);
        while (threads_alive() > 1) usleep(1000);
    }
}

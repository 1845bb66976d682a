/* Calls the export of onnx_models.classifier from several threads, and with bad arguments. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

enum { IMAGE = 3 * 20 * 20, SCORES = 5, FEATURES = 16 * 10 * 10, CALLERS = 3, BATCH = 2 };
static net_network *network;
static float images[BATCH][IMAGE], alone[BATCH][SCORES];

static int run(const char *name, int64_t batch, const float *x, float *scores, void *workspace) {
    float features[BATCH][FEATURES];
    net_in inputs[] = {{name, x}};
    net_out outputs[] = {{net_output(1)->name, features}, {net_output(0)->name, scores}};
    return net_run(network, batch, inputs, outputs, workspace, 2);
}

static void *call(void *has_own_workspace) {
    void *workspace = has_own_workspace ? malloc(net_workspace_bytes(2)) : NULL;
    float scores[BATCH][SCORES];
    for (int i = 0; i < 200; i++)
        if (run("image", BATCH, *images, *scores, workspace) || memcmp(scores, alone, sizeof alone)) exit(1);
    free(workspace);
    return NULL;
}

int main(void) {
    for (int i = 0; i < BATCH * IMAGE; i++) images[i / IMAGE][i % IMAGE] = i % 17 / 8.0f - 1;
    if (net_open(&network, 0) || net_input(1) || net_input(0)->bytes != sizeof *images) return 2;
    for (int i = 0; i < BATCH; i++)
        if (run("image", 1, images[i], alone[i], NULL)) return 3;
    if (run("picture", 1, *images, *alone, NULL) != NET_BAD_ARGUMENT) return 4;
    if (run("image", -1, *images, *alone, NULL) != NET_BAD_ARGUMENT) return 5;
    if (run("image", 1, NULL, *alone, NULL) != NET_BAD_ARGUMENT) return 6;
    pthread_t callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call, (void *)i);
    for (size_t i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    net_close(network);
    puts("ok");
}

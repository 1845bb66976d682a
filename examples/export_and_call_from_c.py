"""Export one layer as a C library, and build and run a program that calls it."""

import subprocess
from pathlib import Path

import convsmith as cs

PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include "net.h"

int main(void) {
    static float x[2 * NET_STEM_X_ELEMENTS], w[NET_STEM_W_ELEMENTS], y[2 * NET_STEM_Y_ELEMENTS];
    for (int i = 0; i < 2 * NET_STEM_X_ELEMENTS; i++) x[i] = 1;
    for (int i = 0; i < NET_STEM_W_ELEMENTS; i++) w[i] = 1;

    int batch = 2, threads = 2;
    void *packed = malloc(net_stem_packed_bytes()), *workspace = malloc(net_stem_workspace_bytes(threads));
    int status = net_stem_pack(w, NULL, packed, workspace, threads);
    if (!status) status = net_stem_run(batch, x, packed, y, workspace, threads);
    printf("%s on %s: y[0] = %g\n", net_describe(status), net_target(), y[0]);
    return status || y[0] < 26.99f || y[0] > 27.01f;
}
"""

stem = cs.Problem((1, 3, 64, 64), (16, 3, 3, 3), stride=2, activation="relu", name="stem")
cs.export([stem], "build/net", name="net", target="host,generic")

Path("build/main.c").write_text(PROGRAM)
subprocess.run(["cc", "main.c", "-Inet", "net/libnet.a", "-pthread", "-o", "main"], cwd="build", check=True)
subprocess.run(["build/main"], check=True)

/* All that running built kernels takes. It is compiled into the shim, and into each export for a CPU. */
#define _GNU_SOURCE
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "cpus.c"
#include "team.c"

enum { OK, NEEDS_CONVERSION, NO_MEMORY };

static size_t bytes_for(const Program *program, int threads) {
    return program->shared_bytes + program->thread_bytes * threads;
}

/* So that no later call has to allocate. */
int convsmith_reserve(size_t bytes) {
    Team *team = take_team(bytes);
    if (team) release(team);
    return team ? OK : NO_MEMORY;
}

/* `workspace` may be NULL, for the team's own. */
int convsmith_run(const Program *program, void *const *operands, const int64_t *extents, char *workspace,
                  int threads) {
    Team *team = take_team(workspace ? 0 : bytes_for(program, threads));
    if (!team) return NO_MEMORY;
    run_program(team, program, operands, extents, workspace ? workspace : team->memory, threads);
    release(team);
    return OK;
}

#include "numpy_call.c"
#include "steps.c"
#include "sizing.c"

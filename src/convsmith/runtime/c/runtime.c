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
#include "pool.c"

enum { OK, NEEDS_CONVERSION, NO_MEMORY };

static size_t bytes_for(const Program *program, int threads) {
    return program->shared_bytes + program->thread_bytes * threads;
}

/* So that no later call has to allocate. */
int convsmith_reserve(size_t bytes) {
    Pool *pool = take_pool(bytes);
    if (pool) release(pool);
    return pool ? OK : NO_MEMORY;
}

/* `workspace` may be NULL, for the pool's own. */
int convsmith_run(const Program *program, void *const *operands, const int64_t *extents, char *workspace,
                  int threads) {
    Pool *pool = take_pool(workspace ? 0 : bytes_for(program, threads));
    if (!pool) return NO_MEMORY;
    run_program(pool, program, operands, extents, workspace ? workspace : pool->memory, threads);
    release(pool);
    return OK;
}

#include "numpy_call.c"
#include "steps.c"
#include "sizing.c"

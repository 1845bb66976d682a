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
#include "host.c"
#include "claims.c"
#ifndef POOL
#define POOL "pool.c" /* a benchmark puts simulated cores in its place */
#endif
#include POOL

enum { OK, NEEDS_CONVERSION, NO_MEMORY };

static size_t bytes_for(const Program *program, int threads) {
    return program->shared_bytes + program->thread_bytes * threads;
}

/* The launches go through their phases together. Each phase takes only the threads that it can keep busy. */
static void run_launches(Team *team, Launch *launches, int count, char *scratch, int64_t thread_bytes, int threads) {
    for (Phase phase = {launches, scratch, thread_bytes, 0, 0, 1, float_mode()};; phase.number++) {
        int64_t useful = 0, setup = 0, pass = 1, is_over = 1;
        phase.tasks = 0;
        for (Launch *each = launches; each < launches + count; each++) {
            Progress own = {-1, 1, 0, -1, 1};
            each->program->function(each->operands, each->extents, NULL, NULL, phase.number, 0, 0, &own);
            if (own.tasks >= 0) is_over = 0, phase.tasks += own.tasks, useful += own.threads, setup = own.setup, pass = own.pass;
            each->end = phase.tasks;
        }
        if (is_over) return;
        if (useful > phase.tasks) useful = phase.tasks;
        if (useful > 1 && (useful = staff(team, threads, useful < threads ? useful : threads)) > 1) {
            phase.grain = grain_for(phase.tasks, pass, useful);
            int64_t units = (phase.tasks - 1) / phase.grain + 1;
            share_out(team, &phase, useful < units ? useful : units, setup);
        } else {
            run_tasks(&phase, &(Participant){0}, 0, phase.tasks);
        }
    }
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
    Launch launch = {program, operands, extents, workspace ? workspace : team->memory, 0};
    run_launches(team, &launch, 1, launch.shared + program->shared_bytes, program->thread_bytes, threads);
    release(team);
    return OK;
}

#include "numpy_call.c"
#include "steps.c"
#include "sizing.c"

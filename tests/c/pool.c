/* The pool on a function that counts its tasks. The extents are the number of tasks, and of threads. */
#include "runtime.c"

#include <assert.h>

enum { PHASES = 3, MOST_TASKS = 3 << 20 };
static atomic_char runs[MOST_TASKS];
static atomic_int is_frozen;

static int32_t count(void *const *operands, const int64_t *extents, void *shared, void *scratch, int64_t phase,
                     int64_t first, int64_t last, int64_t *tasks) {
    *tasks = phase < PHASES ? extents[0] : -1;
    if (first == last) return 0;
    assert((char *)scratch >= (char *)shared + 64 && (char *)scratch <= (char *)shared + 64 * extents[1]);
    assert(runs[extents[0] - 1 - first] >= phase); /* the phase before is over */
    while (first < last) assert(runs[first++]++ == phase);
    return 0;
}

static void check(int64_t tasks, int threads) {
    memset(runs, 0, tasks);
    assert(!convsmith_run(&(Program){count, 64, 64}, NULL, (int64_t[]){tasks, threads}, NULL, threads));
    for (int64_t task = 0; task < tasks; task++) assert(runs[task] == PHASES);
}

static void freeze(int signal) {
    for (is_frozen = 1; is_frozen;) usleep(100);
}

int main(void) {
    for (int round = 0; round < 20000; round++) check(rand() % 70, 1 + rand() % 9);
    check(MOST_TASKS, 64);

    /* Workers block the program's signals, so one of ours stands in for a worker that gets no core. */
    Pool *pool = pools;
    dismiss_teams();
    pool->members = aligned_alloc(APART, MOST_THREADS * sizeof(Member));
    pool->members[pool->workers = 1] = (Member){.pool = pool};
    signal(SIGUSR1, freeze);
    pthread_create(&pool->members[1].thread, NULL, help, &pool->members[1]);
    pthread_kill(pool->members[1].thread, SIGUSR1);
    while (!is_frozen) usleep(100);
    for (int round = 0; round < 100; round++) check(16, 2);
    is_frozen = 0;
    check(16, 2);
}

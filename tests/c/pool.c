/* The pool on a function that counts its tasks: pool CALLS FORKS. The extents are the numbers of tasks and of threads. */
#include "runtime.c"

#include <assert.h>
#include <sys/wait.h>

enum { PHASES = 3, CALLERS = 6, MANY_TASKS = 3 << 20, MOST_WORKERS = 8 };
static atomic_int is_frozen;
static int calls, forks;

/* The counts are plain memory, so ThreadSanitizer reports any phase that isn't ordered after the one before. */
static int32_t count(void *const *operands, const int64_t *extents, void *shared, void *scratch, int64_t phase,
                     int64_t first, int64_t last, Progress *progress) {
    char *runs = operands[0];
    progress->tasks = phase < PHASES ? extents[0] : -1, progress->threads = MOST_THREADS, progress->setup = extents[0] % 3;
    progress->pass = 1 + extents[0] % 7;
    if (first == last) return 0;
    assert((char *)scratch >= (char *)shared + 64 && (char *)scratch <= (char *)shared + 64 * extents[1]);
    *(int64_t *)scratch = first;
    for (int64_t task = first; task < last; task++) {
        assert(!phase || runs[(phase - 1) * extents[0] + extents[0] - 1 - task] == 1);
        runs[phase * extents[0] + task]++;
    }
    assert(*(int64_t *)scratch == first); /* nobody else has this scratch memory */
    return 0;
}

static void check(int64_t tasks, int threads) {
    char *runs = calloc(PHASES, tasks + 1);
    assert(!convsmith_run(&(Program){count, 64, 64}, (void *[]){runs}, (int64_t[]){tasks, threads}, NULL, threads));
    for (int64_t task = 0; task < PHASES * tasks; task++) assert(runs[task] == 1);
    free(runs);
}

static void *call(void *seed) {
    unsigned state = (uintptr_t)seed;
    for (int round = 0; round < calls / CALLERS; round++) {
        check(rand_r(&state) % 70, 1 + rand_r(&state) % (MOST_WORKERS + 1));
        if (rand_r(&state) % 500 == 0) usleep(2000); /* so that the number of callers changes, and workers sleep */
        if (rand_r(&state) % calls >= forks) continue;
        int status, child = fork();
        if (!child) alarm(60), check(64, 3), _exit(0);
        assert(waitpid(child, &status, 0) == child && !status);
    }
    return NULL;
}

static void freeze(int signal) {
    for (is_frozen = 1; is_frozen;) usleep(100);
}

int main(int count, char **arguments) {
    calls = atoi(arguments[1]), forks = atoi(arguments[2]);
    pthread_t callers[CALLERS];
    for (uintptr_t i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call, (void *)i);
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    assert(pool.hired <= MOST_WORKERS);
    if (!forks) return 0;
    check(MANY_TASKS, 64);
    assert(grain_for(32 * 86, 86, 2) == 86 && grain_for(32 * 86, 86, 64) == 43 && grain_for(3 * 4, 4, 2) == 2);

    /* A worker that is stuck in a handler stands for one without a core. A fault's signal reaches it. */
    signal(SIGTRAP, freeze);
    pthread_kill(teams->seated[1]->thread, SIGTRAP);
    while (!is_frozen) usleep(100);
    for (int round = 0; round < 100; round++) check(16, 2), check(200, 64);
    is_frozen = 0;
    check(16, 2);
}

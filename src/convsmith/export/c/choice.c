/* Picks the first of `targets` that this CPU runs, and checks what every call on a CPU takes. */
enum { TARGETS = sizeof targets / sizeof *targets, LINE = 64 };

static int chosen = -1;

/* Before the program's own constructors, which may already call us. */
__attribute__((constructor(101))) static void choose_target(void) {
    for (int target = TARGETS - 1; target >= 0; target--)
        if (!(targets[target].needs & ~cpu_features())) chosen = target;
}

const char *PUBLIC(target)(void) { return chosen < 0 ? NULL : targets[chosen].name; }

static int thread_count(int threads) { return threads > 0 ? threads : threads ? 1 : convsmith_usual_threads(); }

static char *aligned(void *workspace) { return workspace ? (char *)workspace + -(uintptr_t)workspace % LINE : NULL; }

static int refusal(int is_valid, int threads) {
    if (chosen < 0) return STATUS(UNSUPPORTED);
    return is_valid && threads >= 0 && threads <= MOST_THREADS ? STATUS(OK) : STATUS(BAD_ARGUMENT);
}

/* Threads that share out a phase's tasks, and never wait for a thread that has no core.

   Each thread is dealt one stretch of the tasks, the same at every call, so that it finds its data in its own
   cache. It claims pieces from the front of that, and then from the back of the others'. The caller is one
   of the threads, and waits only for pieces that were claimed: a worker that never runs is never missed. */

/* Runs a phase's tasks from `first` to before `last`, and says how many it has: -1 after the last phase. */
typedef int32_t Function(void *const *operands, const int64_t *extents, void *shared, void *scratch,
                         int64_t phase, int64_t first, int64_t last, int64_t *tasks);

typedef struct {
    Function *function;
    int64_t shared_bytes, thread_bytes; /* of workspace */
} Program;

typedef struct {
    const Program *program;
    void *const *operands;
    const int64_t *extents;
    char *workspace;
    int64_t number, tasks, grain; /* a stretch counts in units of `grain` tasks */
    uint64_t float_mode;          /* the caller's, so that no result depends on which thread took a task */
} Phase;

/* One word, so that a claim is one exchange. The serial keeps a late thread out of a later phase. */
typedef struct { uint64_t first : 20, last : 20, serial : 24; } Stretch;

enum { MOST_UNITS = (1 << 20) - 1, PIECES = 4, POOLS = 256, APART = 128, HUGE_PAGE = 2 << 20 };
/* Nanoseconds. Spinning longer than a wake-up takes would only keep the core from others. */
enum { PATIENCE = 100000, PATIENCE_WITHIN_A_CALL = 2000000, BEFORE_YIELDING = 20000 };

typedef struct Pool Pool;

typedef struct {
    _Alignas(APART) _Atomic Stretch stretch;
    atomic_int is_asleep;
    Pool *pool;
    pthread_t thread;
} Member;

/* Each concurrent caller has a pool of its own, with a workspace that is kept between calls. */
struct Pool {
    _Alignas(APART) atomic_int is_taken;
    char *memory;
    size_t bytes;
    Member *members; /* the first is the caller */
    const struct Lender *lender;
    int workers;
    unsigned serial;
    _Alignas(APART) Phase phase; /* read only by a thread that holds a claim */
    atomic_int threads, bell, is_in_a_call, is_dismissed;
    _Alignas(APART) atomic_int unfinished; /* units */
};

static Pool pools[2 * POOLS]; /* the second half work with borrowed threads, and hire none */

/* A host's OpenMP, whose threads one caller uses in place of workers: GOMP_parallel and omp_get_thread_num. */
typedef struct Lender {
    void (*parallel)(void (*work)(void *), void *argument, unsigned threads, unsigned flags);
    int (*thread)(void);
} Lender;

#ifdef IN_PYTHON
static _Thread_local const Lender *lender;
#else
static const Lender *const lender = NULL;
#endif

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void idle(int64_t waited) {
    if (waited > BEFORE_YIELDING) sched_yield();
#if defined __x86_64__
    __builtin_ia32_pause();
#elif defined __aarch64__
    __asm__ volatile("yield");
#endif
}

/* The rounding, the exception masks, and whether denormals count as 0; without the flags that arithmetic raises. */
static uint64_t float_mode(void) {
#if defined __x86_64__
    return __builtin_ia32_stmxcsr() & ~0x3fu;
#elif defined __aarch64__
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
#else
    return 0;
#endif
}

static void set_float_mode(uint64_t mode) {
#if defined __x86_64__
    __builtin_ia32_ldmxcsr(mode);
#elif defined __aarch64__
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
#endif
}

static void run_tasks(const Phase *phase, int thread, int64_t first, int64_t last) {
    const Program *program = phase->program;
    char *scratch = phase->workspace + program->shared_bytes + program->thread_bytes * thread;
    program->function(phase->operands, phase->extents, phase->workspace, scratch, phase->number, first,
                      last < phase->tasks ? last : phase->tasks, &(int64_t){0});
}

/* Works until nothing is left to claim. */
static void take_part(Pool *pool, int thread, unsigned serial) {
    int threads = atomic_load_explicit(&pool->threads, memory_order_relaxed), done = 0;
    uint64_t own = float_mode();
    for (int step = 0; step < threads; step++) {
        _Atomic Stretch *stretch = &pool->members[(thread + step) % threads].stretch;
        for (Stretch all = *stretch; all.serial == serial && all.first < all.last; all = *stretch) {
            Stretch claim = all, rest = all;
            int units = (all.last - all.first + PIECES - 1) / PIECES;
            if (step) claim.first = rest.last = all.last - units;
            else claim.last = rest.first = all.first + units;
            if (!atomic_compare_exchange_weak(stretch, &all, rest)) continue;
            uint64_t wanted = pool->phase.float_mode;
            if (own != wanted) set_float_mode(wanted);
            run_tasks(&pool->phase, thread, claim.first * pool->phase.grain, claim.last * pool->phase.grain);
            if (own != wanted) set_float_mode(own); /* the thread may be the host's */
            done += units;
        }
    }
    if (done) pool->unfinished -= done;
}

static unsigned serial_of(Member *member) { return atomic_load(&member->stretch).serial; }

static void ring(Pool *pool) {
    pool->bell++;
    syscall(SYS_futex, &pool->bell, FUTEX_WAKE_PRIVATE, INT32_MAX, NULL, NULL, 0);
}

/* Spins between calls only while they follow each other closely. Else something runs between them, such as
   PyTorch, whose threads need the core; and a thread that wakes gets a core sooner than one that yielded. */
static void await_phase(Member *self, unsigned done, int *expects_more) {
    Pool *pool = self->pool;
    int64_t start = nanoseconds(), waited = 0;
    while (serial_of(self) == done &&
           waited < (pool->is_in_a_call ? PATIENCE_WITHIN_A_CALL : *expects_more ? PATIENCE : 0)) {
        idle(waited);
        waited = nanoseconds() - start;
    }
    if (serial_of(self) != done && waited < PATIENCE) return;
    for (;;) {
        int bell = pool->bell;
        self->is_asleep = 1;
        if (serial_of(self) != done || pool->is_dismissed) break;
        syscall(SYS_futex, &pool->bell, FUTEX_WAIT_PRIVATE, bell, NULL, NULL, 0);
    }
    self->is_asleep = 0;
    *expects_more = nanoseconds() - start < 2 * PATIENCE;
}

static void *help(void *member) {
    Member *self = member;
    int expects_more = 1;
    for (unsigned serial = 0; !self->pool->is_dismissed; await_phase(self, serial, &expects_more))
        take_part(self->pool, self - self->pool->members, serial = serial_of(self));
    return NULL;
}

static void lend_a_hand(void *argument) {
    Pool *pool = argument;
    int thread = pool->lender->thread();
    if (thread < pool->threads) take_part(pool, thread, pool->serial);
}

/* Returns the threads that there are, which may be fewer than asked for. */
static int hire(Pool *pool, int threads) {
    if (threads <= pool->workers + 1) return threads;
    if (!pool->members) {
        if (!(pool->members = aligned_alloc(APART, MOST_THREADS * sizeof(Member)))) return 1;
        pool->members[0] = (Member){.pool = pool}; /* a new worker may look at it before the first deal */
    }
    if (pool->lender) {
        for (int i = 0; i < threads; i++) pool->members[i].is_asleep = 0;
        return threads;
    }
    cpu_set_t cpus = allowed_cpus();
    sigset_t all, usual;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &usual); /* the program's signals are for its own threads */
    for (; pool->workers + 1 < threads; pool->workers++) {
        Member *member = &pool->members[pool->workers + 1];
        *member = (Member){.pool = pool};
        if (pthread_create(&member->thread, NULL, help, member)) break;
        pthread_setaffinity_np(member->thread, sizeof cpus, &cpus);
    }
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    return pool->workers + 1;
}

static void share_out(Pool *pool, const Phase *phase, int threads) {
    pool->phase = *phase;
    pool->phase.grain = (phase->tasks - 1) / MOST_UNITS + 1;
    int64_t units = (phase->tasks - 1) / pool->phase.grain + 1;
    unsigned serial = pool->serial = pool->serial % ((1 << 24) - 1) + 1;
    atomic_store_explicit(&pool->threads, threads, memory_order_relaxed);
    atomic_store_explicit(&pool->is_in_a_call, 1, memory_order_relaxed);
    atomic_store_explicit(&pool->unfinished, units, memory_order_relaxed);
    for (int i = 0; i < threads; i++) {
        Stretch dealt = {(units * i + threads - 1) / threads, (units * (i + 1) + threads - 1) / threads, serial};
        atomic_store_explicit(&pool->members[i].stretch, dealt, memory_order_release);
    }
    atomic_thread_fence(memory_order_seq_cst);
    int sleepers = 0;
    for (Member *worker = pool->members + 1; worker < pool->members + threads; worker++)
        sleepers += worker->is_asleep && atomic_exchange(&worker->is_asleep, 0);
    if (sleepers) ring(pool);
    if (pool->lender) pool->lender->parallel(lend_a_hand, pool, 0, 0);
    else take_part(pool, 0, serial);
    for (int64_t start = pool->unfinished ? nanoseconds() : 0; pool->unfinished;) idle((nanoseconds() - start) / 10);
}

static void run_program(Pool *pool, const Program *program, void *const *operands, const int64_t *extents,
                        char *workspace, int threads) {
    for (Phase phase = {program, operands, extents, workspace, 0, 0, 1, float_mode()};; phase.number++) {
        program->function(operands, extents, NULL, NULL, phase.number, 0, 0, &phase.tasks);
        if (phase.tasks < 0) return;
        if (phase.tasks > 1 && (threads = hire(pool, threads)) > 1) share_out(pool, &phase, threads);
        else run_tasks(&phase, 0, 0, phase.tasks);
    }
}

static void release(Pool *pool) {
    if (pool->is_in_a_call) atomic_store_explicit(&pool->is_in_a_call, 0, memory_order_relaxed);
    atomic_store_explicit(&pool->is_taken, 0, memory_order_release);
}

/* On huge pages if it is large, since a network walks through much more memory than the TLB covers. */
static char *allocate(size_t bytes) {
    size_t page = bytes < HUGE_PAGE / 2 ? 4096 : HUGE_PAGE, whole = (bytes / page + 1) * page;
    char *memory = aligned_alloc(page, whole);
    if (memory && page == HUGE_PAGE) madvise(memory, whole, MADV_HUGEPAGE);
    return memory;
}

/* A free pool whose own workspace holds `bytes`, or NULL for want of memory. */
static Pool *take_pool(size_t bytes) {
    Pool *first = pools + (lender ? POOLS : 0), *pool = first;
    while (atomic_exchange_explicit(&pool->is_taken, 1, memory_order_acquire))
        if (++pool == first + POOLS) pool = first, sched_yield();
    if (pool->lender != lender) pool->lender = lender;
    if (pool->bytes >= bytes) return pool;
    free(pool->memory);
    pool->memory = allocate(bytes);
    pool->bytes = pool->memory ? bytes : 0;
    if (pool->memory) return pool;
    release(pool);
    return NULL;
}

/* A child has none of the workers, nor the other callers, who may have been halfway through anything. */
static void start_over(void) {
    for (Pool *pool = pools; pool < pools + 2 * POOLS; pool++)
        if (pool->is_taken) memset(pool, 0, sizeof *pool);
        else if (pool->workers) pool->workers = 0;
}

__attribute__((constructor(101))) static void prepare_for_forks(void) { pthread_atfork(NULL, NULL, start_over); }

/* The workers' code is about to be unloaded. At exit, a pool that is still at work is left to it. */
__attribute__((destructor(101))) static void dismiss_teams(void) {
    for (Pool *pool = pools; pool < pools + 2 * POOLS; pool++) {
        if (atomic_exchange(&pool->is_taken, 1)) continue;
        pool->is_dismissed = 1;
        if (pool->workers) ring(pool);
        for (; pool->workers; pool->workers--) pthread_join(pool->members[pool->workers].thread, NULL);
        free(pool->members);
        free(pool->memory);
        pool->members = NULL, pool->memory = NULL, pool->bytes = 0, pool->is_dismissed = 0;
        release(pool);
    }
}

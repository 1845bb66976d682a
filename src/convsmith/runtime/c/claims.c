/* How a phase's tasks are grouped for the threads that there are, and claimed.

   Each thread is dealt one stretch of the tasks, the same at every call, so that it finds its data in its own
   cache. It claims pieces from the front of that, and then from the back of a few others'. Nobody writes the
   stretches out: one that is still from an earlier phase counts as whole. */

typedef struct {
    int64_t tasks;    /* of the phase; -1 after the last one */
    int64_t threads;  /* that its work can keep busy */
    int64_t setup;    /* about what it costs to begin a run of tasks, such as by a copy, counted in tasks */
    int64_t prepared; /* the run that the scratch memory is set up for, or -1 */
    int64_t pass;     /* tasks that go through their data together; each piece of them goes through it all again */
} Progress;

/* Runs a phase's tasks from `first` to before `last`, and describes the phase. */
typedef int32_t Function(void *const *operands, const int64_t *extents, void *shared, void *scratch,
                         int64_t phase, int64_t first, int64_t last, Progress *progress);

typedef struct {
    Function *function;
    int64_t shared_bytes, thread_bytes; /* of workspace */
} Program;

/* One call of a kernel. Several that are independent, as for the images of a batch, go through their phases together. */
typedef struct {
    const Program *program;
    void *const *operands;
    const int64_t *extents;
    char *shared;
    int64_t end; /* of its tasks, which follow those of the launch before */
} Launch;

typedef struct {
    Launch *launches;
    char *scratch;
    int64_t thread_bytes, number, tasks, grain; /* a stretch counts in units of `grain` tasks */
    uint64_t float_mode;                        /* the caller's, so that no result depends on who took a task */
} Phase;

/* Each is one word, so that it changes at once. The serial keeps a late thread out of a later phase. */
typedef struct { uint64_t first : 20, last : 20, serial : 24; } Stretch;
typedef struct { uint64_t units : 20, threads : 11, setup : 9, serial : 24; } Deal;

enum { MOST_UNITS = (1 << 20) - 1, MOST_SETUP = (1 << 9) - 1, LAST_SERIAL = (1 << 24) - 1 };
enum { APART = 128, FAN_OUT = 4, FINEST_SHARE = 16, UNEVENNESS = 8 };

/* The threads form a tree, down which a phase is announced, and up which its end is reported. */
typedef struct {
    _Alignas(APART) _Atomic Stretch stretch;
    atomic_int done; /* units of the stretch, and whole subtrees */
    atomic_uint finished; /* in the root, the serial of the last phase that ended */
} Seat;

typedef struct {
    _Alignas(APART) _Atomic Deal deal;
    Phase phase; /* read only by a thread that holds a claim */
    Seat *seats; /* the first is the caller's */
} Board;

/* What a thread knows of a phase. */
typedef struct {
    Deal deal;
    int thread, victim;
    const Launch *launch; /* that `progress` is of */
    Progress progress;
} Participant;

static Stretch dealt(Deal deal, int seat) {
    return (Stretch){(int64_t)deal.units * seat / deal.threads, (int64_t)deal.units * (seat + 1) / deal.threads, deal.serial};
}

/* The owner leaves no rest that would not repay another thread's setup, and a thief leaves the owner as much time
   as it takes itself. */
static int piece(Deal deal, int left, int is_own) {
    if (!is_own) return left > deal.setup + 1 ? (left - deal.setup) / 2 : 1;
    int least = deal.units / deal.threads / FINEST_SHARE + 1, quarter = (left + 3) / 4;
    if (least < 2 * deal.setup) least = 2 * deal.setup;
    if (quarter < least) quarter = least;
    return left - quarter < least ? left : quarter;
}

static int claim(Board *board, const Participant *self, Stretch *claimed) {
    _Atomic Stretch *stretch = &board->seats[self->victim].stretch;
    for (Stretch seen = *stretch; atomic_load(&board->deal).serial == self->deal.serial;) {
        Stretch rest = *claimed = seen.serial == self->deal.serial ? seen : dealt(self->deal, self->victim);
        if (rest.first == rest.last) break;
        int is_own = self->victim == self->thread, units = piece(self->deal, rest.last - rest.first, is_own);
        if (is_own) claimed->last = rest.first += units;
        else claimed->first = rest.last -= units;
        if (atomic_compare_exchange_weak(stretch, &seen, rest)) return 1;
    }
    return 0;
}

/* A thread looks at those whose number differs from its own in one bit. Only the caller then goes on to all others,
   and only until the phase ends, so that the stretch of a thread without a core is never left. */
static int next_victim(Board *board, Participant *self) {
    int threads = self->deal.threads, bit = self->victim ^ self->thread;
    if (!(bit & (bit - 1)))
        for (bit = bit ? 2 * bit : 1; bit < threads; bit *= 2)
            if ((self->victim = self->thread ^ bit) < threads) return 1;
    if (self->thread || board->seats->finished == self->deal.serial) return 0;
    int other = self->victim & (self->victim - 1) ? self->victim + 1 : 3;
    self->victim = other + !(other & (other - 1));
    return self->victim < threads;
}

static void report(Board *board, Deal deal, int seat, int units) {
    for (;; seat = (seat - 1) / FAN_OUT, units = 1) {
        Stretch own = dealt(deal, seat);
        int children = deal.threads - (FAN_OUT * seat + 1);
        children = children < 0 ? 0 : children < FAN_OUT ? children : FAN_OUT;
        if ((board->seats[seat].done += units) < (int)(own.last - own.first) + children) return;
        atomic_store_explicit(&board->seats[seat].done, 0, memory_order_relaxed);
        if (!seat) break;
    }
    atomic_store_explicit(&board->seats->finished, deal.serial, memory_order_release);
}

static void run_tasks(const Phase *phase, Participant *self, int64_t first, int64_t last) {
    char *scratch = phase->scratch + phase->thread_bytes * self->thread;
    if (last > phase->tasks) last = phase->tasks;
    int64_t start = 0;
    for (const Launch *launch = phase->launches; start < last; start = launch++->end) {
        if (launch->end <= first || launch->end == start) continue;
        if (launch != self->launch) self->launch = launch, self->progress.prepared = -1;
        launch->program->function(launch->operands, launch->extents, launch->shared, scratch, phase->number,
                                  first > start ? first - start : 0, (last < launch->end ? last : launch->end) - start,
                                  &self->progress);
    }
}

/* Cuts passes into as few pieces as keep the threads about evenly busy. Returns the tasks in one piece. */
static int64_t grain_for(int64_t tasks, int64_t pass, int threads) {
    int64_t even = (tasks - 1) / threads + 1, grain = 1;
    for (int64_t cuts = (pass - 1) / even + 1; cuts < pass && grain == 1; cuts++) {
        int64_t each = (pass - 1) / cuts + 1;
        if (((even - 1) / each + 1) * each <= even + even / UNEVENNESS) grain = each;
    }
    return grain * MOST_UNITS < tasks ? (tasks - 1) / MOST_UNITS + 1 : grain;
}

/* Announces the phase that is on the board. */
static Deal deal_out(Board *board, int threads, int64_t setup) {
    Phase *phase = &board->phase;
    unsigned serial = atomic_load_explicit(&board->deal, memory_order_relaxed).serial % LAST_SERIAL + 1;
    for (int seat = 0; serial == 1 && seat < MOST_THREADS; seat++) /* an idle seat's old serial could come round */
        if (atomic_load(&board->seats[seat].stretch).serial) board->seats[seat].stretch = (Stretch){0};
    setup /= phase->grain;
    Deal deal = {(phase->tasks - 1) / phase->grain + 1, threads, setup < MOST_SETUP ? setup : MOST_SETUP, serial};
    atomic_store_explicit(&board->deal, deal, memory_order_release);
    return deal;
}

/* Simulated cores, in place of the runtime's pool.

   First each core's own tasks are timed on this one thread, one core after the other, so that each has the caches to
   itself. Then the real claims are replayed in the order of the cores' clocks. What a core takes from another is run
   and timed again, with its setup and cold caches. So some tasks run twice, and the results mean nothing.

   This machine's own interruptions would each delay a whole simulated phase. So the pieces' times go into a log, and
   a replay takes them from there, once they are the medians of several runs. */
enum { DOUBLING = 1000, CLAIM = 100 }; /* nanoseconds */

typedef struct { char *memory; size_t bytes; int cores; Board board; } Team;
typedef struct { Participant self; double clock; int units, is_done; } Core;

static Seat seats[MOST_THREADS];
static double unit_times[MOST_UNITS];
static Team only = {.board.seats = seats};
static int64_t saved; /* by which the simulated clock is behind the real one */

int64_t convsmith_simulated_nanoseconds(void) { return nanoseconds() - saved; }

static double *piece_times;
static int64_t pieces;
static int is_a_replay;

/* Returns how many pieces went into the last log. */
int64_t convsmith_simulated_log(double *times, int replays) {
    int64_t logged = pieces;
    piece_times = times, is_a_replay = replays, pieces = 0;
    return logged;
}

static int staff(Team *team, int threads, int wanted) { return team->cores = threads, wanted; }

/* All cores use one scratch memory, which is then as warm as a real core's own. */
static int64_t timed(const Phase *phase, Participant *self, int first, int last) {
    int64_t start = nanoseconds();
    run_tasks(phase, self, first * phase->grain, last * phase->grain);
    return nanoseconds() - start;
}

static void time_own_tasks(const Phase *phase, Deal deal, int seat) {
    Participant self = {deal};
    for (Stretch rest = dealt(deal, seat); rest.first < rest.last;) {
        int units = piece(deal, rest.last - rest.first, 1);
        double time = timed(phase, &self, rest.first, rest.first + units);
        if (is_a_replay) time = piece_times[pieces++];
        else if (piece_times) piece_times[pieces++] = time;
        for (int i = 0; i < units; i++) unit_times[rest.first++] = time / units;
    }
}

static void advance(Board *board, Core *core) {
    Stretch claimed;
    core->clock += CLAIM;
    if (claim(board, &core->self, &claimed)) {
        core->units += claimed.last - claimed.first;
        if (core->self.victim != core->self.thread) core->clock += timed(&board->phase, &(Participant){0}, claimed.first, claimed.last);
        else while (claimed.first < claimed.last) core->clock += unit_times[claimed.first++];
        return;
    }
    if (core->units) report(board, core->self.deal, core->self.victim, core->units);
    core->units = 0, core->is_done = !next_victim(board, &core->self);
}

static void share_out(Team *team, const Phase *phase, int threads, int64_t setup) {
    int64_t start = nanoseconds();
    team->board.phase = *phase;
    Deal deal = deal_out(&team->board, threads, setup);
    Core cores[threads], *earliest = cores;
    for (int i = 0; i < threads; i++) cores[i] = (Core){{deal, i, i}}, time_own_tasks(&team->board.phase, deal, i);
    while (seats->finished != deal.serial) {
        earliest = NULL;
        for (Core *each = cores; each < cores + threads; each++)
            if (!each->is_done && (!earliest || each->clock < earliest->clock)) earliest = each;
        advance(&team->board, earliest);
    }
    saved += nanoseconds() - start - (int64_t)earliest->clock - (int64_t)(DOUBLING * __builtin_log2(team->cores));
}

static Team *take_team(size_t bytes) {
    if (only.bytes < bytes) free(only.memory), only.memory = allocate(only.bytes = bytes);
    return &only;
}

static void release(Team *team) {}

#define nanoseconds convsmith_simulated_nanoseconds

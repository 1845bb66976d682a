/* Runs a network's steps, on one pool that stays awake between them. runtime/program.py describes them. */
enum { ARENA, WEIGHTS, PACKED, FIRST_PORT };

typedef struct { int64_t place, byte; } Reference;
typedef struct { Program program; int64_t count; const Reference *operands; } Step;
typedef struct { int64_t bytes, has_batch; } Port; /* bytes: for one run of the steps */

typedef struct {
    const Step *steps;
    const Port *ports;
    int64_t count, inputs, outputs, batch;
    int64_t arena_bytes, shared_bytes, thread_bytes;
    const int64_t *values; /* see sizing.c */
} Steps;

static size_t steps_bytes(const Steps *all, int threads) {
    return all->arena_bytes + all->shared_bytes + all->thread_bytes * threads;
}

static void run_once(Pool *pool, const Steps *all, char **places, int threads, int64_t *spent) {
    int64_t start = spent ? nanoseconds() : 0;
    for (const Step *step = all->steps; step < all->steps + all->count; step++) {
        void *operands[step->count];
        for (int i = 0; i < step->count; i++) {
            int64_t byte = step->operands[i].byte;
            operands[i] = places[step->operands[i].place] + (all->values ? all->values[byte] : byte);
        }
        run_program(pool, &step->program, operands, all->values, places[ARENA] + all->arena_bytes, threads);
        if (spent) {
            int64_t now = nanoseconds();
            *spent++ += now - start;
            start = now;
        }
    }
}

/* Fewer images than one run takes go through copies that have room for all. */
static int run_padded(Pool *pool, const Steps *all, char **places, void *const *ports, int64_t batch, int threads) {
    int count = all->inputs + all->outputs, status = OK;
    char **copies = places + FIRST_PORT;
    for (int i = 0; i < count; i++) {
        copies[i] = all->ports[i].has_batch ? calloc(1, all->ports[i].bytes) : ports[i];
        if (!copies[i]) status = NO_MEMORY;
        else if (i < all->inputs && copies[i] != ports[i]) memcpy(copies[i], ports[i], all->ports[i].bytes / all->batch * batch);
    }
    if (!status) run_once(pool, all, places, threads, NULL);
    for (int i = 0; i < count; i++) {
        if (!status && i >= all->inputs && copies[i] != ports[i]) memcpy(ports[i], copies[i], all->ports[i].bytes / all->batch * batch);
        if (all->ports[i].has_batch) free(copies[i]);
    }
    return status;
}

/* `ports` holds the inputs and then the outputs. `workspace` may be NULL, and so may `spent`, which has each step's
   nanoseconds added to it. */
int convsmith_run_steps(const Steps *all, const void *weights, void *packed, void *const *ports, int64_t batch,
                        char *workspace, int threads, int64_t *spent) {
    Pool *pool = take_pool(workspace ? 0 : steps_bytes(all, threads));
    if (!pool) return NO_MEMORY;
    char *places[FIRST_PORT + all->inputs + all->outputs];
    places[ARENA] = workspace ? workspace : pool->memory, places[WEIGHTS] = (char *)weights, places[PACKED] = packed;
    int status = batch && batch < all->batch ? run_padded(pool, all, places, ports, batch, threads) : OK;
    for (int64_t done = 0; done < batch && batch >= all->batch; done += all->batch) {
        int64_t first = done + all->batch <= batch ? done : batch - all->batch; /* the last run may step back */
        for (int i = 0; i < all->inputs + all->outputs; i++)
            places[FIRST_PORT + i] = (char *)ports[i] + all->ports[i].has_batch * (all->ports[i].bytes / all->batch) * first;
        run_once(pool, all, places, threads, spent);
    }
    release(pool);
    return status;
}

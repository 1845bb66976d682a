/* Runs built kernels on OpenMP threads, lends them workspace, and checks NumPy arguments quickly. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef _OPENMP
#include <omp.h>
#endif

enum { OK, NEEDS_CONVERSION, NO_MEMORY };
enum { OPERANDS = 4, MAX_AXES = 6, ARENAS = 256 };

/* A program is a sequence of phases. Each thread runs its share of a phase, then waits for the rest. */
typedef struct {
    int32_t (*function)(void *first, void *second, void *extra, void *out, void *shared, void *scratch,
                        int64_t batch, int64_t phase, int64_t thread, int64_t threads);
    int64_t phases, shared_bytes, thread_bytes, batch;
    int64_t x_step, out_step; /* if not 0, the function takes one image; these are the bytes to the next */
} Program;

/* Workspace is shared by all kernels and kept between calls: one arena for each concurrent caller. */
typedef struct {
    atomic_int busy;
    size_t bytes;
    char *memory;
} Arena;

static Arena arenas[ARENAS];
static int threads_are_unsafe;

void convsmith_use_one_thread(void) { threads_are_unsafe = 1; }

/* GNU OpenMP's pool doesn't survive fork(). Retired beforehand, it is made anew on both sides. */
static void before_fork(void) {
#ifdef _OPENMP
    if (!threads_are_unsafe) omp_pause_resource_all(omp_pause_soft);
#endif
}

static void in_child(void) {
    for (int i = 0; i < ARENAS; i++)
        if (atomic_exchange(&arenas[i].busy, 0)) { /* its owner is gone, perhaps halfway through growing it */
            arenas[i].memory = NULL;
            arenas[i].bytes = 0;
        }
}

__attribute__((constructor)) static void start(void) { pthread_atfork(before_fork, NULL, in_child); }

static void give_back(Arena *arena) { atomic_store_explicit(&arena->busy, 0, memory_order_release); }

static Arena *borrow(const Program *program, int threads) {
    size_t bytes = program->shared_bytes + program->thread_bytes * threads;
    int i = 0;
    while (atomic_exchange_explicit(&arenas[i].busy, 1, memory_order_acquire)) i = (i + 1) % ARENAS;
    Arena *arena = &arenas[i];
    if (arena->bytes >= bytes) return arena;
    free(arena->memory);
    arena->memory = aligned_alloc(4096, (bytes + 4095) & ~(size_t)4095);
    arena->bytes = arena->memory ? bytes : 0;
    if (arena->memory) return arena;
    give_back(arena);
    return NULL;
}

int convsmith_reserve(const Program *program, int threads) {
    Arena *arena = borrow(program, threads);
    if (!arena) return NO_MEMORY;
    give_back(arena);
    return OK;
}

static void run_phase(const Program *p, void *const *data, char *workspace, int phase, int thread, int threads) {
    char *scratch = workspace + p->shared_bytes + p->thread_bytes * thread;
    p->function(data[0], data[1], data[2], data[3], workspace, scratch, p->batch, phase, thread, threads);
}

static void run_in(const Program *program, void *const *data, char *workspace, int threads) {
#ifdef _OPENMP
    if (threads > 1 && !threads_are_unsafe) {
#pragma omp parallel num_threads(threads)
        for (int phase = 0; phase < program->phases; phase++) {
            if (phase) {
#pragma omp barrier
            }
            run_phase(program, data, workspace, phase, omp_get_thread_num(), omp_get_num_threads());
        }
        return;
    }
#endif
    for (int phase = 0; phase < program->phases; phase++) run_phase(program, data, workspace, phase, 0, 1);
}

/* `workspace` may be NULL, to borrow one. */
int convsmith_run(const Program *program, void *const *data, char *workspace, int threads) {
    Arena *arena = workspace ? NULL : borrow(program, threads);
    if (!workspace && !arena) return NO_MEMORY;
    for (int64_t image = 0; image < (program->x_step ? program->batch : 1); image++) {
        int64_t x = image * program->x_step, out = image * program->out_step;
        void *moved[] = {(char *)data[0] + x, data[1], data[2] ? (char *)data[2] + out : NULL, (char *)data[3] + out};
        run_in(program, moved, arena ? arena->memory : workspace, threads);
    }
    if (arena) give_back(arena);
    return OK;
}

/* The fields that follow the object header in an ndarray, fixed by NumPy's ABI in versions 1 and 2. */
typedef struct {
    char *data;
    int rank;
    intptr_t *shape, *strides;
    void *base, *dtype;
    int flags;
} Array;
enum { CONTIGUOUS = 0x1, ALIGNED = 0x100, WRITEABLE = 0x400 };

typedef struct {
    void *dtype; /* NULL: not an argument of the call; `bound` is used */
    void *bound;
    int64_t row_bytes, rank; /* a row is all but the first axis */
    intptr_t shape[MAX_AXES];
} Operand;

typedef struct {
    Program program;
    void *ndarray_type, *none;
    int64_t header_bytes, most_threads, takes_any_batch;
    Operand operands[OPERANDS];
} Call;

static const Array *if_ready(const Call *call, const Operand *expected, const char *object, int flags) {
    void *type = ((void *const *)(object + call->header_bytes))[-1];
    const Array *array = (const Array *)(object + call->header_bytes);
    int ready = type == call->ndarray_type && array->dtype == expected->dtype &&
                (array->flags & flags) == flags && array->rank == expected->rank &&
                !memcmp(array->shape + 1, expected->shape + 1, (expected->rank - 1) * sizeof(intptr_t));
    return ready && (call->takes_any_batch || array->shape[0] == expected->shape[0]) ? array : NULL;
}

/* Runs only if the Python objects are exactly what the kernel takes; all else is left to Python. */
int convsmith_call(const Call *call, const char *first, const char *other, const char *out, int threads) {
    const Operand *result = &call->operands[OPERANDS - 1];
    const Array *to = if_ready(call, result, out, CONTIGUOUS | ALIGNED | WRITEABLE);
    int takes_other = call->operands[1].dtype || call->operands[2].dtype;
    if (!to || (!takes_other && other != call->none)) return NEEDS_CONVERSION;
    void *data[OPERANDS] = {[OPERANDS - 1] = to->data};
    Program program = call->program;
    if (call->takes_any_batch) program.batch = to->shape[0];
    for (int i = 0; i < OPERANDS - 1; i++) {
        const Operand *operand = &call->operands[i];
        data[i] = operand->bound;
        if (!operand->dtype) continue;
        const Array *from = if_ready(call, operand, i ? other : first, CONTIGUOUS | ALIGNED);
        if (!from || (call->takes_any_batch && from->shape[0] != program.batch)) return NEEDS_CONVERSION;
        if (from->data < to->data + to->shape[0] * result->row_bytes &&
            to->data < from->data + from->shape[0] * operand->row_bytes)
            return NEEDS_CONVERSION;
        data[i] = from->data;
    }
    if (program.batch <= call->program.batch && threads > call->most_threads) threads = call->most_threads;
    return convsmith_run(&program, data, NULL, threads);
}

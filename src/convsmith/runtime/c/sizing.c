/* Networks for any size. runtime/sizing.py describes the instructions. */
enum { NUMBER, AXIS, ADD, MULTIPLY, DIVIDE, MINIMUM, REQUIRE };
enum { NO_FAULT = -1, TOO_LARGE };

typedef struct { int64_t operation, a, b; } Instruction;

/* `shapes` are the inputs'. Returns the number of the first fault. */
int convsmith_calculate(const Instruction *instructions, int64_t count, const int64_t *const *shapes, int64_t *values) {
    for (int64_t i = 0; i < count; i++) {
        int64_t operation = instructions[i].operation, a = instructions[i].a, b = instructions[i].b;
        if (operation == NUMBER || operation == AXIS) {
            values[i] = operation == NUMBER ? a : shapes[a][b];
        } else if (operation == REQUIRE) {
            if ((values[i] = values[a]) < 0) return b;
        } else if (operation == DIVIDE) {
            int64_t divisor = values[b] > 0 ? values[b] : 1;
            values[i] = values[a] / divisor - (values[a] % divisor < 0);
        } else if (operation == MINIMUM) {
            values[i] = values[a] < values[b] ? values[a] : values[b];
        } else if (operation == ADD ? __builtin_add_overflow(values[a], values[b], &values[i])
                                    : __builtin_mul_overflow(values[a], values[b], &values[i])) {
            return TOO_LARGE;
        }
    }
    return NO_FAULT;
}

/* As convsmith_run_steps, where the bytes of `all`'s ports, arena and references are the places of `values`. */
int convsmith_run_sized(const Steps *all, const int64_t *values, const void *weights, void *packed, void *const *ports,
                        int64_t batch, char *workspace, int threads, int64_t *spent) {
    Port own[all->inputs + all->outputs];
    for (int i = 0; i < all->inputs + all->outputs; i++) own[i] = (Port){values[all->ports[i].bytes], all->ports[i].has_batch};
    Steps sized = *all;
    sized.ports = own, sized.arena_bytes = values[all->arena_bytes], sized.values = values;
    return convsmith_run_steps(&sized, weights, packed, ports, batch, workspace, threads, spent);
}

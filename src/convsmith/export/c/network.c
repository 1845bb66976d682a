/* The functions behind a network's header. `builds` has one entry for each of `targets`. */
struct PUBLIC(network) { char *packed; };

const PUBLIC(tensor) *PUBLIC(input)(int number) { return number >= 0 && number < INPUTS ? &tensors[number] : NULL; }

const PUBLIC(tensor) *PUBLIC(output)(int number) {
    return number >= 0 && number < OUTPUTS ? &tensors[INPUTS + number] : NULL;
}

void PUBLIC(close)(PUBLIC(network) *network) {
    if (network) free(network->packed);
    free(network);
}

int PUBLIC(open)(PUBLIC(network) **opened, int threads) {
    int status = refusal(opened != NULL, threads);
    if (opened) *opened = NULL;
    if (status) return status;
    PUBLIC(network) *network = malloc(sizeof *network);
    if (network && (network->packed = allocate(builds[chosen].packed_bytes)) &&
        !convsmith_run_steps(&builds[chosen].pack, convsmith_weights, network->packed, NULL, 1, NULL,
                             thread_count(threads), NULL)) {
        *opened = network;
        return STATUS(OK);
    }
    PUBLIC(close)(network);
    return STATUS(NO_MEMORY);
}

/* Puts `data` at its tensor's place among the `count` from `first` on. 0 if there is none, or it is taken. */
static int bound(void **places, int first, int count, const char *name, const void *data) {
    for (int i = first; name && data && i < first + count; i++)
        if (!places[i] && !strcmp(name, tensors[i].name)) return places[i] = (void *)data, 1;
    return 0;
}

static int are_bound(void **places, const PUBLIC(in) *inputs, const PUBLIC(out) *outputs) {
    int is_valid = (inputs || !INPUTS) && outputs;
    for (int i = 0; is_valid && i < INPUTS; i++) is_valid = bound(places, 0, INPUTS, inputs[i].name, inputs[i].data);
    for (int i = 0; is_valid && i < OUTPUTS; i++)
        is_valid = bound(places, INPUTS, OUTPUTS, outputs[i].name, outputs[i].data);
    return is_valid;
}

/* `failures` is the port that follows the outputs. */
static int outcome(int status, const int32_t *failures) {
    for (int i = 0; i < CHECKS && !status; i++)
        if (failures[i]) return STATUS(BAD_INDEX) + i;
    return status ? STATUS(NO_MEMORY) : STATUS(OK);
}

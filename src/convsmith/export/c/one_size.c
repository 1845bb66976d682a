/* Calling a network that was built for one size. */
size_t PUBLIC(workspace_bytes)(int threads) {
    return steps_bytes(&builds[chosen < 0 ? 0 : chosen].run, thread_count(threads)) + LINE;
}

int PUBLIC(run)(const PUBLIC(network) *network, int64_t batch, const PUBLIC(in) *inputs, const PUBLIC(out) *outputs,
                void *workspace, int threads) {
    int32_t failures[CHECKS + 1] = {0};
    void *places[INPUTS + OUTPUTS + 1] = {[INPUTS + OUTPUTS] = failures};
    int is_valid = network && (TAKES_ANY_BATCH ? batch >= 0 : batch == 1) && are_bound(places, inputs, outputs);
    int status = refusal(is_valid, threads);
    if (status) return status;
    status = convsmith_run_steps(&builds[chosen].run, convsmith_weights, network->packed, places, batch,
                                 aligned(workspace), thread_count(threads), NULL);
    return outcome(status, failures);
}

/* A pool on memory whose old bytes read as tasks. A new worker may look at the caller's stretch before the first deal. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdlib.h>

static void *stale(size_t alignment, size_t bytes) {
    uint64_t *words = aligned_alloc(alignment, bytes);
    for (size_t i = 0; i < bytes / 8; i++) words[i] = 5 << 20; /* a stretch of five tasks */
    return words;
}

#define aligned_alloc stale
#include "runtime.c"

int main(void) {
    int threads = hire(pools, 2);
    Stretch own = pools->members[0].stretch;
    return threads != 2 || own.first < own.last;
}

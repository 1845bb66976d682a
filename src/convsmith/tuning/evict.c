/* Drops memory from the caches of every core. */
#include <cpuid.h>
#include <immintrin.h>
#include <stddef.h>

__attribute__((target("clflushopt"))) void evict(char *data, size_t bytes) {
    unsigned a, features = 0, c, d;
    __get_cpuid_count(7, 0, &a, &features, &c, &d);
    for (size_t i = 0; i < bytes; i += 64)
        if (features & bit_CLFLUSHOPT)
            _mm_clflushopt(data + i);
        else
            _mm_clflush(data + i); /* far slower on Intel's cores, where each waits for the last */
    _mm_mfence();
}

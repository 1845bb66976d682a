/* What this CPU can run, and its system saves the registers for, under /proc/cpuinfo's names. */
enum {
    HAS_fma = 1 << 0, HAS_movbe = 1 << 1, HAS_f16c = 1 << 2, HAS_bmi1 = 1 << 3, HAS_avx2 = 1 << 4, HAS_bmi2 = 1 << 5,
    HAS_avx_vnni = 1 << 6, HAS_avx512f = 1 << 7, HAS_avx512dq = 1 << 8, HAS_avx512cd = 1 << 9,
    HAS_avx512bw = 1 << 10, HAS_avx512vl = 1 << 11, HAS_avx512_vnni = 1 << 12, HAS_avx512_bf16 = 1 << 13,
};

#ifdef __x86_64__
#include <cpuid.h>

static unsigned cpu_features(void) {
#define IF_BIT(word, bit, feature) (word >> bit & 1 ? HAS_##feature : 0)
    unsigned a, b, c, d, saved, subleaves;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c >> 27 & 1) || !(c >> 28 & 1)) return 0; /* OSXSAVE, AVX */
    __asm__("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    unsigned found = IF_BIT(c, 12, fma) | IF_BIT(c, 22, movbe) | IF_BIT(c, 29, f16c);
    if ((saved & 0x6) != 0x6 || !__get_cpuid_count(7, 0, &subleaves, &b, &c, &d)) return 0;
    found |= IF_BIT(b, 3, bmi1) | IF_BIT(b, 5, avx2) | IF_BIT(b, 8, bmi2);
    if ((saved & 0xe0) == 0xe0)
        found |= IF_BIT(b, 16, avx512f) | IF_BIT(b, 17, avx512dq) | IF_BIT(b, 28, avx512cd) |
                 IF_BIT(b, 30, avx512bw) | IF_BIT(b, 31, avx512vl) | IF_BIT(c, 11, avx512_vnni);
    if (subleaves && __get_cpuid_count(7, 1, &a, &b, &c, &d)) found |= IF_BIT(a, 4, avx_vnni) | IF_BIT(a, 5, avx512_bf16);
    return found;
}
#else
static unsigned cpu_features(void) { return 0; }
#endif

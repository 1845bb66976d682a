#include <cuda_fp16.h>
#define HELPER __device__ __forceinline__

struct Bfloat {
    unsigned short bits;
    Bfloat() = default;
    HELPER explicit Bfloat(float value) {
        unsigned word = __float_as_int(value);
        bits = value != value ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
    }
    HELPER explicit operator float() const { return __int_as_float(bits << 16); }
};

// A vector moves as one word. As a structure of halves, it would be taken apart and put together again.
template <class Word> HELPER Word load(const void *from) { return *(const Word *)from; }
template <class Word> HELPER void store(void *to, Word word) { *(Word *)to = word; }
template <class Word> HELPER Word zero() { return Word(); }
template <class T, class Word> HELPER T lane(const Word &word, int number) {
    if (sizeof(T) != 2) return ((const T *)&word)[number];
    unsigned pair;  // hidden from the compiler, which would else choose between a load and zero half by half
    asm("mov.b32 %0, %1;" : "=r"(pair) : "r"(((const unsigned *)&word)[number / 2]));
    return ((const T *)&pair)[number % 2];
}
template <class Word, class T, class... Rest> HELPER Word joined(T first, Rest... rest) {
    alignas(Word) const T lanes[] = {first, rest...};
    return *(const Word *)lanes;
}

// __dp4a has no form for unsigned times signed bytes.
HELPER int dot4(unsigned a, int b, int sum) {
    asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

HELPER unsigned in_shared(const void *place) { return (unsigned)__cvta_generic_to_shared(place); }

// Unless `is_inside`, it reads nothing and stores zeros.
template <int Bytes> HELPER void copy_async(void *to, const void *from, bool is_inside) {
    if (Bytes == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], %2, %3;" :: "r"(in_shared(to)), "l"(from), "n"(16), "r"(is_inside ? 16 : 0) : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" :: "r"(in_shared(to)), "l"(from), "n"(Bytes), "r"(is_inside ? Bytes : 0) : "memory");
}
HELPER void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Left> HELPER void await_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(Left) : "memory"); }

// Four matrices of 8 rows of 16 bytes. Each thread names one row, and gets 4 bytes of each matrix.
template <bool Transposed> HELPER uint4 load_matrices(const void *row) {
    uint4 m;
    if (Transposed)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(in_shared(row)) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];" : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(in_shared(row)) : "memory");
    return m;
}

// A warp adds 16 rows times 8 columns, 32 bytes deep. sm_75 does that in pieces.
HELPER void mma_float16(float &c0, float &c1, float &c2, float &c3, uint4 a, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
    for (int i = 0; i < 2; i++)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(i ? a.z : a.x), "r"(i ? a.w : a.y), "r"(i ? b1 : b0));
#endif
}

#if __CUDA_ARCH__ >= 800
HELPER void mma_bfloat16(float &c0, float &c1, float &c2, float &c3, uint4 a, unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
#endif

HELPER void mma_uint8(int &c0, int &c1, int &c2, int &c3, uint4 a, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+r"(c0), "+r"(c1), "+r"(c2), "+r"(c3) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
    for (int i = 0; i < 2; i++) {
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(c0), "+r"(c1) : "r"(i ? a.z : a.x), "r"(i ? b1 : b0));
        asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(c2), "+r"(c3) : "r"(i ? a.w : a.y), "r"(i ? b1 : b0));
    }
#endif
}

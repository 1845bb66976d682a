// Runs generated CUDA on the CPU: one fiber a thread, each as far as its next barrier, first or last first.
#pragma once
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define __align__(n) __attribute__((aligned(n)))
using __half = _Float16;

extern char __start_shared_memory[] __attribute__((weak)), __stop_shared_memory[] __attribute__((weak));
static struct Coordinates { unsigned x, y, z; } threadIdx, blockIdx;

namespace emulator {
enum State { READY, AT_WARP_BARRIER, AT_BARRIER, DONE };
struct Copy { void *to; const void *from; size_t size; };
struct Thread {
    ucontext_t context;
    State state;
    std::vector<Copy> issued, committed;
    char stack[1 << 18];
};
using Kernel = void (*)(void *, void *, void *, void *, void *);

static ucontext_t scheduler;
static Thread *current;
static Kernel kernel;
static void **arguments;
static const char *fault;

static void require(bool holds, const char *otherwise) { if (!holds) fault = otherwise; }
static void wait_in(State state) { current->state = state; swapcontext(&current->context, &scheduler); }
static void run_thread() { kernel(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]); current->state = DONE; }

static bool release(Thread *first, Thread *end, State barrier) {
    for (Thread *each = first; each < end; each++) if (each->state != barrier) return false;
    for (Thread *each = first; each < end; each++) each->state = READY;
    return true;
}

static void run_block(Thread *threads, int count, Coordinates size, bool backwards) {
    memset(__start_shared_memory, 0xff, __stop_shared_memory - __start_shared_memory);
    for (Thread *each = threads; each < threads + count; each++) {
        getcontext(&each->context);
        each->context.uc_stack = {each->stack, 0, sizeof each->stack};
        each->context.uc_link = &scheduler;
        each->state = READY;
        makecontext(&each->context, run_thread, 0);
    }
    do {
        for (int turn = 0, warps = (count + 31) / 32; turn < warps; turn++) {
            int first = 32 * (backwards ? warps - 1 - turn : turn), end = first + 32 < count ? first + 32 : count;
            do {
                for (int lane = first; lane < end; lane++) {
                    unsigned id = backwards ? end - 1 - (lane - first) : lane;
                    threadIdx = {id % size.x, id / size.x % size.y, id / size.x / size.y};
                    current = threads + id;
                    if (current->state == READY) swapcontext(&scheduler, &current->context);
                }
            } while (release(threads + first, threads + end, AT_WARP_BARRIER));
        }
    } while (release(threads, threads + count, AT_BARRIER));
    require(release(threads, threads + count, DONE), "threads wait at different barriers");
}
}  // namespace emulator

extern "C" const char *emulate(emulator::Kernel kernel, void **arguments, unsigned blocks, Coordinates size, int backwards) {
    emulator::kernel = kernel, emulator::arguments = arguments, emulator::fault = nullptr;
    int count = size.x * size.y * size.z;
    auto *threads = new emulator::Thread[count];
    for (unsigned block = 0; block < blocks; block++) {
        blockIdx = {backwards ? blocks - 1 - block : block, 0, 0};
        emulator::run_block(threads, count, size, backwards);
    }
    delete[] threads;
    return emulator::fault;
}

inline void __syncthreads() { emulator::wait_in(emulator::AT_BARRIER); }
inline void __syncwarp() { emulator::wait_in(emulator::AT_WARP_BARRIER); }
inline void atomicAdd(float *sum, float term) { *sum += term; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }

inline int dp4a_u32_s32(unsigned a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += uint8_t(a >> shift) * int8_t(b >> shift);
    return sum;
}

// A copy spoils its destination at once, and lands as late as it may.
inline void __pipeline_memcpy_async(void *to, const void *from, size_t size) {
    emulator::require((size == 4 || size == 8 || size == 16) && (uintptr_t(to) | uintptr_t(from)) % size == 0,
                      "cp.async is misaligned");
    memset(to, 0xff, size);
    emulator::current->issued.push_back({to, from, size});
}
inline void __pipeline_commit() {
    for (auto copy : emulator::current->issued) emulator::current->committed.push_back(copy);
    emulator::current->issued.clear();
}
inline void __pipeline_wait_prior(int pending) {
    emulator::require(pending == 0, "only waiting for all copies is emulated");
    for (auto copy : emulator::current->committed) memcpy(copy.to, copy.from, copy.size);
    emulator::current->committed.clear();
}

// Each thread of a warp sums half a row of the accumulator.
namespace nvcuda::wmma {
struct matrix_a; struct matrix_b; struct accumulator; struct row_major; struct col_major;
enum layout_t { mem_row_major, mem_col_major };
template <class Use, int M, int N, int K, class T, class Order = void> struct fragment { float at[16][16]; };
template <> struct fragment<accumulator, 16, 16, 16, float> { float at[8]; };
using Sums = fragment<accumulator, 16, 16, 16, float>;

inline void require_alignment(const void *start, size_t row_bytes) {
    emulator::require(uintptr_t(start) % 32 == 0 && row_bytes % 16 == 0, "a fragment is misaligned");
}
inline void fill_fragment(Sums &sums, float value) { for (float &each : sums.at) each = value; }

template <class Use, class Order>
void load_matrix_sync(fragment<Use, 16, 16, 16, __half, Order> &to, const __half *from, unsigned leading) {
    require_alignment(from, leading * sizeof *from);
    bool by_rows = __is_same(Order, row_major);
    for (int i = 0; i < 16; i++)
        for (int j = 0; j < 16; j++) to.at[i][j] = from[by_rows ? i * leading + j : j * leading + i];
}

template <class A, class B>
void mma_sync(Sums &to, const fragment<matrix_a, 16, 16, 16, __half, A> &a,
              const fragment<matrix_b, 16, 16, 16, __half, B> &b, Sums sums) {
    for (int j = 0; j < 8; j++)
        for (int k = 0; k < 16; k++) sums.at[j] += a.at[threadIdx.x / 2][k] * b.at[k][threadIdx.x % 2 * 8 + j];
    to = sums;
}

inline void store_matrix_sync(float *to, const Sums &sums, unsigned leading, layout_t order) {
    require_alignment(to, leading * sizeof *to);
    for (unsigned j = 0, row = threadIdx.x / 2; j < 8; j++) {
        unsigned column = threadIdx.x % 2 * 8 + j;
        to[order == mem_row_major ? row * leading + column : column * leading + row] = sums.at[j];
    }
}
}  // namespace nvcuda::wmma

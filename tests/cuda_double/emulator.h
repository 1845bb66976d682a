// What generated CUDA sees of the emulator. Every kernel includes it, so it holds no container.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))
#define __align__(n) __attribute__((aligned(n)))
#define AT_THIS_LINE (emulator::line = __LINE__, 0)
using __half = _Float16;
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

extern char __start_shared_memory[] __attribute__((weak)), __stop_shared_memory[] __attribute__((weak));
struct Coordinates { unsigned x, y, z; };
extern Coordinates threadIdx, blockIdx;

namespace emulator {
enum State { READY, AT_WARP_BARRIER, AT_BARRIER, DONE };
extern int line;
void require(bool holds, const char *otherwise);
void wait_in(State state);
void note(const void *place, size_t bytes);
void next_turn();
int own_lane();
uintptr_t *offered_by(int lane);
}  // namespace emulator

inline void __syncthreads() { emulator::wait_in(emulator::AT_BARRIER); }
inline void atomicAdd(float *sum, float term) { *sum += term; }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline size_t __cvta_generic_to_shared(const void *place) { return (const char *)place - __start_shared_memory; }

#include "instructions.h"

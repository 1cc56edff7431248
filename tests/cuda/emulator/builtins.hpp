// What the CUDA compiler has built in, for a host compiler.
#pragma once

#include <stddef.h>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __forceinline__ inline
#define __shared__ static  // blocks run one at a time
#define __builtin_assume(fact)

struct Index {
  unsigned x;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

extern "C" {
extern Index threadIdx, blockIdx;
void __syncthreads();

// From the C library. Its headers would declare much that NVRTC lacks.
void* memcpy(void*, const void*, size_t);
float fabsf(float), sqrtf(float), log1pf(float), log2f(float), exp2f(float);
float fminf(float, float), fmaxf(float, float), copysignf(float, float), fmaf(float, float, float);
double fabs(double), sqrt(double), log1p(double), log2(double), exp2(double), pow(double, double);
double fmin(double, double), fmax(double, double), copysign(double, double);
double fma(double, double, double);
}

inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

inline void sincospif(float turns, float* sine, float* cosine) {
  *sine = __builtin_sin(3.141592653589793 * turns);
  *cosine = __builtin_cos(3.141592653589793 * turns);
}

template <class Word>
void __stwb(Word* target, Word value) {
  *target = value;
}

// The linker's bounds of this library's static variables, which are the kernels' shared memory.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

// How the stand-in driver calls a kernel whose argument's type it does not know. A block starts
// with NaN in shared memory: the last block's values could make up for a missing barrier.
#define EXPORT_KERNEL(name)                                                        \
  extern "C" void thread_of_##name(void** arguments) {                             \
    if (threadIdx.x == 0) __builtin_memset(__bss_start, 0xFF, _end - __bss_start); \
    softleap::name(*static_cast<softleap::Chosen::Table*>(*arguments));            \
  }

// What rules ask of their value types, for a GPU thread's scalars.
#pragma once

#include "rules/segment.hpp"

#define SOFTLEAP_INLINE __device__ __forceinline__

namespace softleap {
namespace {

template <class V>
SOFTLEAP_INLINE V splat(double value) {
  return static_cast<V>(value);
}

template <class V>
SOFTLEAP_INLINE V select(bool condition, V chosen, V other) {
  return condition ? chosen : other;
}

SOFTLEAP_INLINE float abs(float x) { return ::fabsf(x); }
SOFTLEAP_INLINE float sqrt(float x) { return ::sqrtf(x); }
SOFTLEAP_INLINE float min(float a, float b) { return ::fminf(a, b); }
SOFTLEAP_INLINE float max(float a, float b) { return ::fmaxf(a, b); }
SOFTLEAP_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
SOFTLEAP_INLINE float copysign(float size, float sign) { return ::copysignf(size, sign); }
SOFTLEAP_INLINE float log1p(float x) { return ::log1pf(x); }
// Not __log2f, whose absolute error near 1 would ruin the small radii of normal noise.
SOFTLEAP_INLINE float log2(float x) { return ::log2f(x); }
SOFTLEAP_INLINE float exp2_of_product(float a, float b) { return ::exp2f(a * b); }

SOFTLEAP_INLINE double abs(double x) { return ::fabs(x); }
SOFTLEAP_INLINE double sqrt(double x) { return ::sqrt(x); }
SOFTLEAP_INLINE double min(double a, double b) { return ::fmin(a, b); }
SOFTLEAP_INLINE double max(double a, double b) { return ::fmax(a, b); }
SOFTLEAP_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }
SOFTLEAP_INLINE double copysign(double size, double sign) { return ::copysign(size, sign); }
SOFTLEAP_INLINE double log1p(double x) { return ::log1p(x); }
SOFTLEAP_INLINE double log2(double x) { return ::log2(x); }
SOFTLEAP_INLINE double exp2_of_product(double a, double b) { return ::exp2(a * b); }

SOFTLEAP_INLINE int min(int a, int b) { return a < b ? a : b; }
SOFTLEAP_INLINE float to_float(int word) { return static_cast<float>(word); }
SOFTLEAP_INLINE int to_bits(float value) { return __float_as_int(value); }
SOFTLEAP_INLINE float from_bits(int bits) { return __int_as_float(bits); }

SOFTLEAP_INLINE u64 multiply_low_words(u64 a, u64 b) {
  return static_cast<u64>(static_cast<u32>(a)) * static_cast<u32>(b);
}

SOFTLEAP_INLINE void quarter_turns(float t, float& cosine, float& sine) {
  ::sincospif(0.5f * t, &sine, &cosine);
}

}  // namespace
}  // namespace softleap

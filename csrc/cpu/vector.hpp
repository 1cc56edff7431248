// The SIMD types of the instruction set this file is compiled for, and what rules ask of them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <xsimd/xsimd.hpp>

#include "rules/segment.hpp"

#if defined(_MSC_VER)
#define SOFTLEAP_INLINE __forceinline
#define SOFTLEAP_UNROLL
#else
#define SOFTLEAP_INLINE inline __attribute__((always_inline))
#define SOFTLEAP_UNROLL _Pragma("GCC unroll 8")
#endif

namespace softleap {
namespace {

constexpr int kBlock = 512;  // elements that go through each stage together

template <class T>
constexpr int kLine = 64 / sizeof(T);  // elements in a cache line

template <class T>
using Batch = xsimd::batch<T, SOFTLEAP_ARCH>;
using Floats = Batch<float>;
using Doubles = Batch<double>;
using Words = Batch<std::int32_t>;
using WideWords = Batch<std::uint64_t>;

using xsimd::abs;
using xsimd::copysign;
using xsimd::fma;
using xsimd::log1p;
using xsimd::max;
using xsimd::min;
using xsimd::select;

template <class V>
SOFTLEAP_INLINE V splat(double value) {
  return V(static_cast<typename V::value_type>(value));
}

SOFTLEAP_INLINE double sqrt(double value) { return ::sqrt(value); }
SOFTLEAP_INLINE Floats sqrt(Floats value) { return xsimd::sqrt(value); }
SOFTLEAP_INLINE Doubles sqrt(Doubles value) { return xsimd::sqrt(value); }

SOFTLEAP_INLINE Floats to_float(Words words) { return xsimd::batch_cast<float>(words); }
SOFTLEAP_INLINE Words to_bits(Floats value) { return xsimd::bitwise_cast<std::int32_t>(value); }
SOFTLEAP_INLINE Floats from_bits(Words bits) { return xsimd::bitwise_cast<float>(bits); }

// What xsimd lacks, though every instruction set has it.

// The full product of each lane's low 32 bits.
SOFTLEAP_INLINE WideWords multiply_low_words(WideWords a, WideWords b) {
#if XSIMD_WITH_NEON64
  return vmull_u32(vmovn_u64(a), vmovn_u64(b));
#elif SOFTLEAP_VECTOR_BITS == 512
  return _mm512_mul_epu32(a, b);
#elif SOFTLEAP_VECTOR_BITS == 256
  return _mm256_mul_epu32(a, b);
#else
  return _mm_mul_epu32(a, b);
#endif
}

// 16-bit values to and from the high halves of as many words.
SOFTLEAP_INLINE Words load_high_halves(const u16* stored) {
#if XSIMD_WITH_NEON64
  return vreinterpretq_s32_u32(vshll_n_u16(vld1_u16(stored), 16));
#elif SOFTLEAP_VECTOR_BITS == 512
  const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(stored));
  return Words(_mm512_cvtepu16_epi32(halves)) << 16;
#elif SOFTLEAP_VECTOR_BITS == 256
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(stored));
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves),
                             _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,  //
                                               -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E));
#else
  const __m128i halves = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(stored));
  return _mm_unpacklo_epi16(_mm_setzero_si128(), halves);
#endif
}

SOFTLEAP_INLINE void store_high_halves(Words words, u16* stored) {
#if XSIMD_WITH_NEON64
  vst1_u16(stored, vshrn_n_u32(vreinterpretq_u32_s32(words), 16));
#elif SOFTLEAP_VECTOR_BITS == 512
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(stored), _mm512_cvtepi32_epi16(words >> 16));
#elif SOFTLEAP_VECTOR_BITS == 256
  const __m256i halves = _mm256_shuffle_epi8(words, _mm256_set1_epi64x(0x0F0E0B0A07060302));
  _mm_storeu_si128(
      reinterpret_cast<__m128i*>(stored),
      _mm_blend_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1), 0xC));
#else
  words = words >> 16;
  _mm_storel_epi64(reinterpret_cast<__m128i*>(stored), _mm_packs_epi32(words, words));
#endif
}

#if SOFTLEAP_VECTOR_BITS == 512
SOFTLEAP_INLINE Floats load_float16(const u16* stored) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(stored)));
}
#elif SOFTLEAP_VECTOR_BITS == 256
SOFTLEAP_INLINE Floats load_float16(const u16* stored) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(stored)));
}
#endif

SOFTLEAP_INLINE void prefetch(std::uintptr_t address) {
#if defined(_MSC_VER)
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T0);
#else
  __builtin_prefetch(reinterpret_cast<const void*>(address));
#endif
}

// Highest power first.
template <class T, class... Rest>
SOFTLEAP_INLINE Batch<T> polynomial(Batch<T> x, T leading, Rest... rest) {
  Batch<T> sum(leading);
  ((sum = fma(sum, x, Batch<T>(rest))), ...);
  return sum;
}

// These have no special cases, which makes them several times faster than xsimd's. The float32
// polynomials are minimax fits.

// For positive normal numbers. Absolute error 3e-7, before the result's own rounding.
SOFTLEAP_INLINE Floats log2(Floats x) {
  const Words bits = to_bits(x);
  const Words exponent = (bits - Words(0x3F3504F3)) >> 23;  // leaves [sqrt(1/2), sqrt(2))
  const Floats f = from_bits(bits - (exponent << 23)) - Floats(1);
  const Floats ratio = polynomial(f, 0.170634276f, -0.272697758f, 0.29726259f, -0.358961869f,
                                  0.480465035f, -0.721375871f, 1.44269973f);
  return fma(f, ratio, to_float(exponent));
}

// 2^(a * b), for a product in (-126, 128). Relative error 2e-7.
SOFTLEAP_INLINE Floats exp2_of_product(Floats a, Floats b) {
  const Floats rounder(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
  const Floats shifted = fma(a, b, rounder);
  const Floats power = polynomial(fma(a, b, rounder - shifted), 0.00132764711f, 0.00967554111f,
                                  0.0555071327f, 0.240221197f, 0.693146967f, 1.00000007f);
  return from_bits(to_bits(power) + (to_bits(shifted) << 23));
}

// The float64 pair are series, taken as far as the last place.

SOFTLEAP_INLINE Doubles log2(Doubles x) {
  const WideWords bits = xsimd::bitwise_cast<std::uint64_t>(x);
  const WideWords biased = (bits + WideWords(0x00095F619980C433)) >> 52;  // as for float32
  const Doubles m = xsimd::bitwise_cast<double>(bits - ((biased - WideWords(1023)) << 52));
  const Doubles exponent =
      xsimd::bitwise_cast<double>(biased | WideWords(0x4330000000000000)) - (0x1p52 + 1023);
  const Doubles s = (m - 1.0) / (m + 1.0);  // log(m) = 2 atanh(s)
  return fma(
      s,
      polynomial(s * s, 0.15186263588304877, 0.16972882833987804, 0.19235933878519512,
                 0.22195308321368667, 0.2623081892525388, 0.3205988979753252, 0.4121985831111324,
                 0.5770780163555853, 0.9617966939259756, 2.8853900817779268),
      exponent);
}

SOFTLEAP_INLINE Doubles exp2_of_product(Doubles a, Doubles b) {
  const Doubles rounder(0x1.8p52);
  const Doubles shifted = fma(a, b, rounder);
  const Doubles power = polynomial(
      fma(a, b, rounder - shifted), 2.5678435993488196e-11, 4.44553827187081e-10,
      7.054911620801121e-09, 1.0178086009239696e-07, 1.3215486790144305e-06, 1.5252733804059838e-05,
      0.00015403530393381606, 0.0013333558146428441, 0.009618129107628477, 0.055504108664821576,
      0.2402265069591007, 0.6931471805599453, 1.0);
  return xsimd::bitwise_cast<double>(xsimd::bitwise_cast<std::uint64_t>(power) +
                                     (xsimd::bitwise_cast<std::uint64_t>(shifted) << 52));
}

// Of the angle t * pi / 2, for t in [-1, 1]. Absolute error 2e-7.
SOFTLEAP_INLINE void quarter_turns(Floats t, Floats& cosine, Floats& sine) {
  const Floats z = t * t;
  cosine = polynomial(z, 0.000858190621f, -0.0208106275f, 0.253650745f, -1.23369821f, 0.999999953f);
  sine =
      t * polynomial(z, 0.000150820574f, -0.00467222794f, 0.0796884806f, -0.64596336f, 1.57079629f);
}

}  // namespace
}  // namespace softleap

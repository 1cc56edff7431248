// Counter-based noise: Philox4x32-7 (Salmon, Moraes, Dror and Shaw, 2011).
// Counter (element / 4, step) gives four words, one for each of four consecutive elements.
// Coarse noise takes a byte for each, low byte first, so its counter is (element / 16, step).
#pragma once

#include "rules/rule.hpp"

namespace softleap {
namespace {

// The fewest rounds with which the generator's authors report that it passes BigCrush.
constexpr int kPhiloxRounds = 7;

// Each word sits in the low half of a 64-bit lane of W; the high halves are ignored, which
// spares SIMD code all shuffling.
template <class W>
struct Philox {
  W word[4];

  SOFTLEAP_INLINE void start(W quad, u64 step) {
    word[0] = quad;
    word[1] = quad >> 32;
    word[2] = W(step);
    word[3] = W(step >> 32);
  }

  SOFTLEAP_INLINE void round(W key0, W key1) {
    const W product0 = multiply_low_words(word[0], W(0xD2511F53u));
    const W product1 = multiply_low_words(word[2], W(0xCD9E8D57u));
    word[0] = (product1 >> 32) ^ (word[1] ^ key0);
    word[1] = product1;
    word[2] = (product0 >> 32) ^ (word[3] ^ key1);
    word[3] = product0;
  }
};

SOFTLEAP_INLINE u32 round_key(u64 key, int half, int round) {
  return static_cast<u32>(key >> (32 * half)) + (half ? 0xBB67AE85u : 0x9E3779B9u) * round;
}

// F holds float32 values and I the same number of signed 32-bit words.

// Uniform on [-1, 1].
template <class F, class I>
SOFTLEAP_INLINE F to_uniform(I word) {
  return to_float(word) * F(0x1p-31f);
}

// Uniform on 256 levels in (-1, 1), from a signed byte. The variance is 1/3 to within 2e-5.
SOFTLEAP_INLINE float to_coarse(signed char byte) {
  return (static_cast<float>(byte) + 0.5f) * 0x1p-7f;
}

// Box-Muller: the radius, which reaches 6.66, from one word...
template <class F, class I>
SOFTLEAP_INLINE F normal_radius(I word) {
  const F uniform = fma(to_float(word & I(0x7FFFFFFF)), F(0x1p-31f), F(0x1p-32f));
  return sqrt(log2(uniform) * F(-1.38629436f));
}

// ...and the direction from another: half a circle, mirrored by the word's lowest bit.
template <class F, class I>
SOFTLEAP_INLINE void normal_pair(F radius, I word, F& first, F& second) {
  F cosine, sine;
  quarter_turns(to_uniform<F>(word), cosine, sine);
  first = from_bits(to_bits(radius * cosine) ^ (word << 31));
  second = radius * sine;
}

}  // namespace
}  // namespace softleap

// 16-bit storage. Arithmetic is float32, and results are rounded stochastically, so an update
// far below one unit in the last place still counts on average.
// F holds float32 values, and I as many signed words, each with its 16 bits in the high half.
#pragma once

#include "rules/rule.hpp"

namespace softleap {
namespace {

// 32 bits that are uniform for each element and independent from step to step. Within one step
// they are a Weyl sequence, which costs one addition and spreads the rounding errors evenly.
struct Dither {
  static constexpr u32 kStride = 0x9E3779B9u;
  u32 offset;

  SOFTLEAP_INLINE Dither(u64 rounding_key, int operand)
      : offset(static_cast<u32>(rounding_key * (2 * operand + 0xD1342543DE82EF95ull) >> 32) +
               static_cast<u32>(rounding_key) * operand) {}

  SOFTLEAP_INLINE u32 at(i64 element) const { return offset + static_cast<u32>(element) * kStride; }
};

// `round` takes the top 16 bits of the dither, and leaves rubbish in its result's low half.

struct BFloat16 {
  template <class F, class I>
  SOFTLEAP_INLINE static F widen(I stored) {
    return from_bits(stored);
  }

  template <class F, class I>
  SOFTLEAP_INLINE static I round(F value, I dither) {
    // A carry out of a NaN's payload would turn it into a number.
    return to_bits(select(value == value, value, from_bits(I(0x7FC00000)))) + dither;
  }
};

struct Float16 {
  static constexpr int kRebias = (127 - 15) << 23;
  static constexpr int kLeastNormal = kRebias + (1 << 23);
  static constexpr int kInfinity = 0x7C00 << 13;
  static constexpr int kMagnitude = 0x7FFFFFFF;

  template <class F, class I>
  SOFTLEAP_INLINE static F widen(I stored) {
    const I size = (stored & I(kMagnitude)) >> 3;
    const I normal = size + select(size < I(kInfinity), I(kRebias), I(2 * kRebias));
    const I subnormal = to_bits(to_float(size) * F(0x1p-37f));
    return from_bits(select(size < I(1 << 23), subnormal, normal) | (stored & I(~kMagnitude)));
  }

  template <class F, class I>
  SOFTLEAP_INLINE static I round(F value, I dither) {
    const I size = to_bits(value) & I(kMagnitude);
    // Adding the least normal number lines a subnormal's bits up with the fraction's.
    const I subnormal = to_bits(from_bits(size) + F(0x1p-14f)) - I(kLeastNormal);
    const I aligned = select(size < I(kLeastNormal), subnormal, size - I(kRebias));
    const I rounded = min(aligned + (dither >> 3), I(kInfinity));
    return select(size > I(0x7F800000), I(0x7E00 << 13), rounded) << 3 |
           (to_bits(value) & I(~kMagnitude));
  }
};

}  // namespace
}  // namespace softleap

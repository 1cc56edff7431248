// 16-bit storage. Arithmetic is float32, and results are rounded stochastically, so an update
// far below one unit in the last place still counts on average.
// Scalar and free of branches: CPU compilers vectorise the loops around these.
#pragma once

#include "rules/rule.hpp"

namespace softleap {
namespace {

// 32 bits that are uniform for each element and independent from step to step. Within one step
// they are a Weyl sequence, which costs one addition and spreads the rounding errors evenly.
struct Dither {
  u32 offset;

  SOFTLEAP_INLINE Dither(u64 rounding_key, int operand)
      : offset(static_cast<u32>(rounding_key * (2 * operand + 0xD1342543DE82EF95ull) >> 32) +
               static_cast<u32>(rounding_key) * operand) {}

  SOFTLEAP_INLINE u32 at(u32 element) const { return offset + element * 0x9E3779B9u; }
};

SOFTLEAP_INLINE float float_of(u32 bits) { return from_bits(static_cast<int>(bits)); }
SOFTLEAP_INLINE u32 bits_of(float value) { return static_cast<u32>(to_bits(value)); }

struct BFloat16 {
  SOFTLEAP_INLINE static float widen(u16 stored) { return float_of(u32{stored} << 16); }

  SOFTLEAP_INLINE static u16 round(float value, u32 dither) {
    // A carry out of a NaN's payload would turn it into a number.
    const u32 bits = value == value ? bits_of(value) + (dither >> 16) : 0x7FC00000u;
    return static_cast<u16>(bits >> 16);
  }
};

struct Float16 {
  static constexpr u32 kRebias = (127u - 15u) << 23;
  static constexpr u32 kLeastNormal = kRebias + (1u << 23);
  static constexpr u32 kInfinity = 0x7C00u;

  SOFTLEAP_INLINE static float widen(u16 stored) {
    const u32 magnitude = stored & 0x7FFFu;
    const u32 normal = (magnitude << 13) + (magnitude >= kInfinity ? 2 * kRebias : kRebias);
    const u32 subnormal = bits_of(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24f);
    return float_of((magnitude < 0x400u ? subnormal : normal) | (stored & 0x8000u) << 16);
  }

  SOFTLEAP_INLINE static u16 round(float value, u32 dither) {
    const u32 magnitude = bits_of(value) & 0x7FFFFFFFu;
    // Adding the least normal number lines a subnormal's bits up with the fraction's.
    const u32 subnormal = bits_of(float_of(magnitude) + 0x1p-14f) - kLeastNormal;
    const u32 aligned = magnitude < kLeastNormal ? subnormal : magnitude - kRebias;
    const u32 rounded = (aligned + (dither >> 19)) >> 13;
    const u32 finite = rounded < kInfinity ? rounded : kInfinity;
    return static_cast<u16>((value == value ? finite : 0x7E00u) | (bits_of(value) >> 16 & 0x8000u));
  }
};

}  // namespace
}  // namespace softleap

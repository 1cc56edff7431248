// What every rule shares. A rule is the mathematics of one element, templated on a value type V
// (a SIMD batch or a GPU scalar). A driver defines these before it includes the rules:
//
//   SOFTLEAP_INLINE, abs, sqrt, min, max, select, fma, copysign, log2, exp2_of_product, log1p,
//   splat<V>(double), to_float, to_bits, from_bits, multiply_low_words and quarter_turns.
//
// `min` and `max` may drop a NaN; rules keep NaNs alive by other means.
//
// A rule sees its element through get, set, has, noise, put_term, carry and carried.
// Everything here has internal linkage, so code built for one instruction set cannot be
// linked in place of another's.
#pragma once

#include "rules/segment.hpp"

// A rule's settings, and their names, which Python checks against the reference's keywords.
#define SOFTLEAP_SETTINGS(...) \
  struct Settings {            \
    double __VA_ARGS__;        \
  };                           \
  static constexpr const char* kSettingNames = #__VA_ARGS__

namespace softleap {
namespace {

constexpr int kMaxCarries = 3;

enum class Noise { kNone, kNormal, kUniform, kCoarse };

// Defaults that a rule overrides.
struct Rule {
  static constexpr const char* kSettingNames = "";
  static constexpr int kSums = 0;
  static constexpr unsigned kOptional = 0;
  // Operands that are often bfloat16 while the rest are not. If there are any, the CPU has extra
  // loops for that case and for all operands being bfloat16.
  static constexpr unsigned kOftenNarrow = 0;
  static constexpr Noise kNoise = Noise::kNone;
  // A long dependency chain can be cut into stages, which the CPU runs on different elements
  // at once. Stages pass values on through `carry`. An operand may be set once, and not read
  // afterwards, since it may have been rounded.
  static constexpr int kStages = 1;

  SOFTLEAP_INLINE bool needs_noise() const { return true; }
};

template <class V>
struct Precision {
  static constexpr bool kIsDouble = sizeof(typename V::value_type) == 8;
};
template <>
struct Precision<float> {
  static constexpr bool kIsDouble = false;
};
template <>
struct Precision<double> {
  static constexpr bool kIsDouble = true;
};

template <class... Operand>
SOFTLEAP_INLINE constexpr unsigned mask_of(Operand... operands) {
  return ((1u << operands) | ...);
}

}  // namespace
}  // namespace softleap

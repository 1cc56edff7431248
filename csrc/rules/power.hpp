// x^exponent, for positive normal x and an exponent in [0, 1) that is the same for all elements.
#pragma once

#include "rules/rule.hpp"

namespace softleap {
namespace {

// A driver may specialise this for a type on which it knows a faster way.
template <class V>
struct Power {
  static constexpr int kStages = 2;
  V exponent;

  SOFTLEAP_INLINE explicit Power(double exponent) : exponent(splat<V>(exponent)) {}

  // Each stage takes the result of the one before.
  template <int Stage>
  SOFTLEAP_INLINE V apply(V value) const {
    // An infinite weight, such as a masked logit, must still give 0 with a gradient of 0.
    if (Stage == 0) return min(log2(value), splat<V>(Precision<V>::kIsDouble ? 1024 : 128));
    return exp2_of_product(exponent, value);
  }
};

}  // namespace
}  // namespace softleap

// The activations other than a clamp.
#pragma once

#include "sparse/lanes.hpp"

namespace softleap::sparse {
namespace {

SOFTLEAP_INLINE Floats exponential(Floats x) {
  return exp2_of_product(min(max(x, Floats(-87.f)), Floats(87.f)), Floats(1.44269504f));
}

// x times the logistic function of t. Far below zero that is 0, however large x is.
SOFTLEAP_INLINE Floats gated(Floats x, Floats t) {
  return select(t < Floats(-87.f), Floats(0.f), x / (Floats(1.f) + exponential(-t)));
}

// The normal distribution's tail is from Abramowitz and Stegun, 7.1.26: absolute error 1e-7.
SOFTLEAP_INLINE Floats gelu(Floats x) {
  const Floats z = min(abs(x), Floats(13.f));
  const Floats t = Floats(1.f) / fma(z, Floats(0.231641888f), Floats(1.f));
  const Floats series =
      polynomial(t, 0.530702714f, -0.726576014f, 0.710706871f, -0.142248368f, 0.127414796f);
  const Floats tail = t * series * exp2_of_product(z * z, Floats(-0.721347520f));
  return xsimd::fnma(z, tail, max(x, Floats(0.f)));
}

SOFTLEAP_INLINE Floats curve(const Activation& activation, Floats x) {
  const Floats zero(0.f), setting(activation.low);
  switch (activation.curve) {
    case Curve::kLeaky:
      return select(x < zero, x * setting, x);
    case Curve::kElu:
      return select(x < zero, xsimd::expm1(min(x, zero)) * setting, x);
    case Curve::kGelu:
      return gelu(x);
    case Curve::kGeluTanh:
      return gated(x, x * fma(x * x, Floats(0.0713548163f), Floats(1.59576912f)));
    case Curve::kSilu:
      return gated(x, x);
    case Curve::kTanh:
      return xsimd::tanh(x);
    case Curve::kSigmoid:
      return gated(Floats(1.f), x);
    case Curve::kHardswish:
      return x * min(max(x + Floats(3.f), zero), Floats(6.f)) * Floats(1.f / 6);
    default:
      return x;
  }
}

void apply_curve(const Activation& activation, float* values, int vectors, const float* mask) {
  for (int t = 0; t < vectors * kLanes; t += kLanes) {
    const Floats result = curve(activation, load(values + t));
    (mask ? result & load(mask + t) : result).store_unaligned(values + t);
  }
}

}  // namespace
}  // namespace softleap::sparse

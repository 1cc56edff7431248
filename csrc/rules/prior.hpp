// The priors' slopes, and the soft threshold that links a latent to its weight.
#pragma once

#include "rules/rule.hpp"

namespace softleap {
namespace {

enum class Force { kFlat, kNormal, kLaplace, kSpikeSlab, kDoublePareto, kSpring };

template <class V>
SOFTLEAP_INLINE V clip(V value, V bound) {
  return min(max(value, -bound), bound);
}

template <class V>
SOFTLEAP_INLINE V soft_threshold(V value, V threshold) {
  return value - clip(value, threshold);
}

// magnitude * sign(value), with sign(0) = 0
template <class V>
SOFTLEAP_INLINE V times_sign(V magnitude, V value) {
  return select(value == splat<V>(0), splat<V>(0), copysign(magnitude, value));
}

// A prior's energy, times `weight`.
template <class V>
struct Prior {
  Force force;
  V gain, knee;

  SOFTLEAP_INLINE Prior(double code, double scale, double shape, double weight)
      : force(static_cast<Force>(static_cast<int>(code))), knee(splat<V>(shape * scale)) {
    gain = splat<V>(weight * (force == Force::kNormal         ? 1 / (scale * scale)
                              : force == Force::kDoublePareto ? shape + 1
                                                              : 1 / scale));
  }

  // The size of the slope of the priors that have a kink at zero.
  SOFTLEAP_INLINE V steepness(V value) const {
    return force == Force::kDoublePareto ? gain / (knee + abs(value)) : gain;
  }

  SOFTLEAP_INLINE V slope(V value) const {
    if (force == Force::kFlat) return splat<V>(0);
    if (force == Force::kNormal) return gain * value;
    return times_sign(steepness(value), value);
  }
};

template <class V>
struct SoftThreshold : Rule {
  static constexpr const char* kName = "soft_threshold";
  enum { kValues, kOperands };
  static constexpr unsigned kWritten = mask_of(kValues);

  SOFTLEAP_SETTINGS(threshold);

  V threshold;

  SOFTLEAP_INLINE SoftThreshold(const Settings& s, double) : threshold(splat<V>(s.threshold)) {}

  template <int, class Element>
  SOFTLEAP_INLINE void apply(Element& e) const {
    e.set(kValues, soft_threshold(e.get(kValues), threshold));
  }
};

// Draws the latent given its weight: the inverse of the soft threshold.
template <class V>
struct Lift : Rule {
  static constexpr const char* kName = "lift";
  enum { kLatent, kWeight, kOperands };
  static constexpr unsigned kWritten = mask_of(kLatent);
  static constexpr Noise kNoise = Noise::kUniform;
  SOFTLEAP_SETTINGS(threshold);

  V threshold;

  SOFTLEAP_INLINE Lift(const Settings& s, double) : threshold(splat<V>(s.threshold)) {}

  template <int, class Element>
  SOFTLEAP_INLINE void apply(Element& e) const {
    const V weight = e.get(kWeight);
    e.set(kLatent, select(weight == splat<V>(0), threshold * e.noise(),
                          weight + copysign(threshold, weight)));
  }
};

}  // namespace
}  // namespace softleap

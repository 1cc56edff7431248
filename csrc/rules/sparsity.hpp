// Pruning to a target sparsity. A weight is zero while its score, latent^2 * importance, is at
// most the cutoff. Above it, weight^2 = latent^2 - cutoff / importance: large ones barely shrink.
#pragma once

#include "rules/rule.hpp"

namespace softleap {
namespace {

SOFTLEAP_INLINE bool in_every_lane(bool condition) { return condition; }
template <class Mask>
SOFTLEAP_INLINE bool in_every_lane(Mask condition) {
  return all(condition);
}

// Never zero, so that any weight has a finite latent.
template <class V>
SOFTLEAP_INLINE V importance(V grad_rms) {
  return grad_rms + splat<V>(1e-7);
}

template <class V>
SOFTLEAP_INLINE V score_of(V latent, V grad_rms) {
  return latent * latent * importance(grad_rms);
}

template <class V>
SOFTLEAP_INLINE V pruned(V latent, V grad_rms, V cutoff) {
  // The floor is below any positive cutoff. Adding zero keeps a zero's sign positive.
  const V zero = splat<V>(0), score = max(score_of(latent, grad_rms), splat<V>(0x1p-126));
  return fma(latent, sqrt(max(splat<V>(1) - cutoff / score, zero)), zero);
}

// The stored latent, unless the weight is no longer its image: then someone has changed it.
template <class V>
SOFTLEAP_INLINE V unpruned(V weight, V latent, V grad_rms, V cutoff, V tolerance) {
  const V zero = splat<V>(0), score = score_of(latent, grad_rms);
  const V expected = copysign(max(score - cutoff, zero), latent);
  const V gap = abs(expected - weight * abs(weight) * importance(grad_rms));
  const auto intact = gap <= tolerance * score;
  if (in_every_lane(intact)) return latent;
  const V lifted = copysign(sqrt(fma(weight, weight, cutoff / importance(grad_rms))), weight);
  return select(intact, latent, select(weight == zero, zero, lifted));
}

// Moves the weights from one cutoff to another.
template <class V>
struct Prune : Rule {
  static constexpr const char* kName = "prune";
  enum { kWeight, kGradRms, kLatent, kOperands };
  static constexpr unsigned kWritten = mask_of(kWeight, kLatent);

  SOFTLEAP_SETTINGS(cutoff, last_cutoff, tolerance);

  V cutoff, last_cutoff, tolerance;

  SOFTLEAP_INLINE Prune(const Settings& s, double)
      : cutoff(splat<V>(s.cutoff)),
        last_cutoff(splat<V>(s.last_cutoff)),
        tolerance(splat<V>(s.tolerance)) {}

  template <int, class Element>
  SOFTLEAP_INLINE void apply(Element& e) const {
    const V grad_rms = e.get(kGradRms);
    const V latent = unpruned(e.get(kWeight), e.get(kLatent), grad_rms, last_cutoff, tolerance);
    e.set(kLatent, latent);
    e.set(kWeight, pruned(latent, grad_rms, cutoff));
  }
};

// How many weights a cutoff would keep.
template <class V>
struct CountKept : Rule {
  static constexpr const char* kName = "count_kept";
  enum { kLatent, kGradRms, kOperands };
  static constexpr unsigned kWritten = 0;
  static constexpr int kSums = 1;

  SOFTLEAP_SETTINGS(cutoff);

  V cutoff;

  SOFTLEAP_INLINE CountKept(const Settings& s, double) : cutoff(splat<V>(s.cutoff)) {}

  template <int, class Element>
  SOFTLEAP_INLINE void apply(Element& e) const {
    const V score = score_of(e.get(kLatent), e.get(kGradRms));
    e.put_term(0, select(score > cutoff, splat<V>(1), splat<V>(0)));
  }
};

}  // namespace
}  // namespace softleap

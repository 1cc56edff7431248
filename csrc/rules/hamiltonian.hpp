// The pieces of one exact transition: draw a momentum, integrate, sum the energy, decide.
#pragma once

#include "rules/prior.hpp"

namespace softleap {
namespace {

struct NoSettings {};

template <class V>
SOFTLEAP_INLINE V kinetic_energy(V momentum, V inv_mass) {
  return splat<V>(0.5) * momentum * (momentum * inv_mass);
}

// The mass is 1 where none is given.
template <class V, class Element>
SOFTLEAP_INLINE V inv_mass_of(const Element& e, int operand) {
  return e.has(operand) ? e.get(operand) : splat<V>(1);
}

template <class V>
struct DrawMomentum : Rule {
  static constexpr const char* kName = "draw_momentum";
  enum { kMomentum, kInvMass, kOperands };
  static constexpr unsigned kWritten = mask_of(kMomentum);
  static constexpr unsigned kOptional = mask_of(kInvMass);
  static constexpr Noise kNoise = Noise::kNormal;
  static constexpr int kSums = 1;
  using Settings = NoSettings;

  SOFTLEAP_INLINE DrawMomentum(const Settings&, double) {}

  template <int, class Element>
  SOFTLEAP_INLINE void apply(Element& e) const {
    const V inv_mass = inv_mass_of<V>(e, kInvMass);
    const V momentum = e.noise() / sqrt(inv_mass);
    e.set(kMomentum, momentum);
    e.put_term(0, kinetic_energy(momentum, inv_mass));
  }
};

// A kick then a drift, so that the two half kicks between gradients are one pass.
template <class V>
struct Leapfrog : Rule {
  static constexpr const char* kName = "leapfrog";
  enum { kWeight, kGrad, kMomentum, kInvMass, kLatent, kOperands };
  static constexpr unsigned kWritten = mask_of(kWeight, kMomentum, kLatent);
  static constexpr unsigned kOptional = mask_of(kInvMass, kLatent);

  SOFTLEAP_SETTINGS(kick, drift, grad_scale, gamma, force, scale, shape, threshold);

  Prior<V> prior;
  V kick, drift, grad_scale, gamma, threshold;
  bool proximal;

  SOFTLEAP_INLINE Leapfrog(const Settings& s, double)
      : prior(s.force, s.scale, s.shape, 1),
        kick(splat<V>(-s.kick)),
        drift(splat<V>(s.drift)),
        grad_scale(splat<V>(s.grad_scale)),
        gamma(splat<V>(s.gamma)),
        threshold(splat<V>(s.threshold)),
        proximal(s.gamma > 0 &&
                 (prior.force == Force::kLaplace || prior.force == Force::kDoublePareto)) {}

  SOFTLEAP_INLINE V force(V weight, V grad, V inv_mass) const {
    if (prior.force == Force::kSpring) return weight + weight - grad;  // grad holds the anchor
    grad = grad * grad_scale;
    if (!proximal) return grad + prior.slope(weight);
    // (w - soft(w - gamma * grad)) / gamma, in a form that does not cancel for small gamma.
    return grad + clip(weight / (gamma * inv_mass) - grad, prior.steepness(weight));
  }

  template <int, class Element>
  SOFTLEAP_INLINE void apply(Element& e) const {
    const V inv_mass = inv_mass_of<V>(e, kInvMass);
    const bool latent = e.has(kLatent);
    V position = latent ? e.get(kLatent) : e.get(kWeight);
    V push = force(position, e.get(kGrad), inv_mass);
    if (latent) push = select(abs(position) <= threshold, splat<V>(0), push);

    const V momentum = fma(kick, push, e.get(kMomentum));
    position = fma(drift * inv_mass, momentum, position);
    e.set(kMomentum, momentum);
    if (latent) e.set(kLatent, position);
    e.set(kWeight, latent ? soft_threshold(position, threshold) : position);
  }
};

// The prior's sum is left unscaled: it is also the statistic that a Gibbs step needs.
template <class V>
struct Energy : Rule {
  static constexpr const char* kName = "energy";
  enum { kWeight, kMomentum, kInvMass, kOperands };
  enum { kKinetic, kStatistic, kNonzero };
  static constexpr unsigned kWritten = 0;
  static constexpr unsigned kOptional = mask_of(kMomentum, kInvMass);
  static constexpr int kSums = 3;

  SOFTLEAP_SETTINGS(force, scale, shape);

  Prior<V> prior;

  SOFTLEAP_INLINE Energy(const Settings& s, double) : prior(s.force, s.scale, s.shape, 1) {}

  SOFTLEAP_INLINE V statistic(V weight) const {
    if (prior.force == Force::kFlat) return splat<V>(0);
    if (prior.force == Force::kNormal) return splat<V>(0.5) * weight * weight;
    if (prior.force == Force::kDoublePareto) return log1p(abs(weight) / prior.knee);
    return abs(weight);
  }

  template <int, class Element>
  SOFTLEAP_INLINE void apply(Element& e) const {
    const V weight = e.get(kWeight), zero = splat<V>(0), one = splat<V>(1);
    const V inv_mass = inv_mass_of<V>(e, kInvMass);
    e.put_term(kKinetic, e.has(kMomentum) ? kinetic_energy(e.get(kMomentum), inv_mass) : zero);
    e.put_term(kStatistic, statistic(weight));
    e.put_term(kNonzero, select(weight == zero, zero, one));
  }
};

template <class V>
struct KeepOrRestore : Rule {
  static constexpr const char* kName = "keep_or_restore";
  enum { kLive, kSaved, kOperands };
  static constexpr unsigned kWritten = mask_of(kLive, kSaved);

  SOFTLEAP_SETTINGS(accept);

  bool accept;

  SOFTLEAP_INLINE KeepOrRestore(const Settings& s, double) : accept(s.accept != 0) {}

  template <int, class Element>
  SOFTLEAP_INLINE void apply(Element& e) const {
    if (accept) {
      e.set(kSaved, e.get(kLive));
    } else {
      e.set(kLive, e.get(kSaved));
    }
  }
};

}  // namespace
}  // namespace softleap

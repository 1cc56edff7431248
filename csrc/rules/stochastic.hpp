// The minibatch sampler's step: preconditioner, force, momentum, noise, move and threshold.
#pragma once

#include "rules/prior.hpp"
#include "rules/sparsity.hpp"

namespace softleap {
namespace {

template <class V>
struct StochasticStep : Rule {
  static constexpr const char* kName = "stochastic_step";
  enum { kWeight, kGrad, kMomentum, kGradRms, kLatent, kOperands };
  static constexpr unsigned kWritten = mask_of(kWeight, kMomentum, kGradRms, kLatent);
  static constexpr unsigned kOptional = mask_of(kLatent);
  // The dynamics depend only on the noise's variance as the step shrinks, and the momentum sums
  // many draws. So a random byte for each element is enough.
  static constexpr Noise kNoise = Noise::kCoarse;
  static constexpr int kStages = 4;
  enum { kPosition, kRms, kStepSize };  // what the stages carry

  static constexpr double kFlatFloor = 1e-5;
  // After warm-up, only a gradient this many times its root mean square raises that. Otherwise
  // a unit that was dead during warm-up would take steps of any size when it wakes.
  static constexpr double kLargestSurprise = 30;

  // A cutoff of 0 or more prunes by score; below 0, `threshold` is a soft threshold.
  SOFTLEAP_SETTINGS(lr, beta1, beta2, temperature, num_data, warmup, max_heat, force, scale, shape,
                    threshold, cutoff, tolerance, regrowth, decay);

  Prior<V> prior;
  V root_lr, beta1, gain1, decay2, gain2, floor, heat_gain, noise_gain;
  V threshold, cutoff, tolerance, regrowth, shrink;
  bool adapting, moving, noisy, prunes, coasts, idle;

  SOFTLEAP_INLINE StochasticStep(const Settings& s, double step)
      : prior(s.force, s.scale, s.shape, 1 / s.num_data) {
    adapting = step <= s.warmup;
    moving = s.lr > 0;
    noisy = moving && s.temperature > 0;
    prunes = s.cutoff >= 0;
    // A pruned weight's latent keeps a force, so that it can grow back. So does any latent
    // early in warm-up: a weight that starts with the wrong sign would have to diffuse across.
    coasts = !prunes && 2 * step > s.warmup;
    idle = !moving && s.cutoff > 0;  // a new grad_rms would move the weights
    const double rate = adapting ? (1 - s.beta2) / (1 - ::pow(s.beta2, step)) : 0;
    root_lr = splat<V>(sqrt(s.lr));
    beta1 = splat<V>(s.beta1);
    gain1 = splat<V>(1 - s.beta1);
    decay2 = splat<V>(1 - rate);
    gain2 = splat<V>(rate);
    floor = splat<V>(prior.force == Force::kFlat ? kFlatFloor : 1 / (s.num_data * s.scale));
    heat_gain = splat<V>(s.lr * s.num_data / (2 * s.max_heat));
    noise_gain = splat<V>(sqrt(6 * s.temperature / s.num_data));  // U(-1, 1) has variance 1/3
    threshold = splat<V>(s.threshold);
    cutoff = splat<V>(s.cutoff);
    tolerance = splat<V>(s.tolerance);
    regrowth = splat<V>(s.regrowth);
    shrink = splat<V>(1 - s.lr * s.decay);
  }

  SOFTLEAP_INLINE bool needs_noise() const { return noisy; }

  // The stored latent, unless the weight is no longer its image: then someone has changed it.
  SOFTLEAP_INLINE V latent_of(V weight, V latent, V grad_rms) const {
    if (prunes) return unpruned(weight, latent, grad_rms, cutoff, tolerance);
    const V gap = abs(soft_threshold(latent, threshold) - weight);
    const auto intact = gap <= tolerance * abs(weight);
    if (in_every_lane(intact)) return latent;
    return select(intact, latent, weight + times_sign(threshold, weight));
  }

  SOFTLEAP_INLINE V next_rms(V grad_rms, V grad) const {
    if (adapting) return sqrt(fma(gain2 * grad, grad, decay2 * grad_rms * grad_rms));
    const V least = abs(grad) * splat<V>(1 / kLargestSurprise);
    return select(least > grad_rms, least, grad_rms);
  }

  template <int Stage, class Element>
  SOFTLEAP_INLINE void apply(Element& e) const {
    if (idle) return;
    if constexpr (Stage == 0) observe(e);
    if (!moving) return;
    if constexpr (Stage == 1) choose_step_size(e);
    if constexpr (Stage == 2) move(e);
    if constexpr (Stage == 3) set_weight(e);
  }

  template <class Element>
  SOFTLEAP_INLINE void observe(Element& e) const {
    const V weight = e.get(kWeight), last_rms = e.get(kGradRms);
    e.carry(kPosition, e.has(kLatent) ? latent_of(weight, e.get(kLatent), last_rms) : weight);
    const V grad_rms = next_rms(last_rms, e.get(kGrad));
    e.set(kGradRms, grad_rms);
    e.carry(kRms, grad_rms);
  }

  template <class Element>
  SOFTLEAP_INLINE void choose_step_size(Element& e) const {
    // Gradient noise adds lr * num_data * grad_rms / 2 to the temperature; more mass limits that.
    const V grad_rms = e.carried(kRms);
    const V mass = fma(grad_rms, max(heat_gain * grad_rms, splat<V>(1)), floor);
    e.carry(kStepSize, root_lr / sqrt(mass));
  }

  template <class Element>
  SOFTLEAP_INLINE void move(Element& e) const {
    const V step_size = e.carried(kStepSize);
    V position = e.carried(kPosition), force = prior.slope(position);
    if (prunes) {
      const V share = select(e.get(kWeight) == splat<V>(0), regrowth, splat<V>(1));
      force = fma(share, e.get(kGrad), force);
    } else {
      force = force + e.get(kGrad);
    }
    if (e.has(kLatent) && coasts) force = select(abs(position) <= threshold, splat<V>(0), force);
    V impulse = step_size * force;
    if (noisy) impulse = fma(noise_gain, e.noise(), impulse);
    const V momentum = fma(gain1, impulse, beta1 * e.get(kMomentum));
    e.set(kMomentum, momentum);
    e.carry(kPosition, position * shrink - step_size * momentum);
  }

  template <class Element>
  SOFTLEAP_INLINE void set_weight(Element& e) const {
    const V position = e.carried(kPosition);
    if (!e.has(kLatent)) return e.set(kWeight, position);
    e.set(kLatent, position);
    e.set(kWeight,
          prunes ? pruned(position, e.carried(kRms), cutoff) : soft_threshold(position, threshold));
  }
};

}  // namespace
}  // namespace softleap

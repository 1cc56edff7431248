// The minibatch sampler's step: preconditioner, force, momentum, noise, move and soft threshold.
#pragma once

#include "rules/prior.hpp"

namespace softleap {
namespace {

template <class V>
struct StochasticStep : Rule {
  static constexpr const char* kName = "stochastic_step";
  enum { kWeight, kGrad, kMomentum, kExpAvgSq, kLatent, kOperands };
  static constexpr unsigned kWritten = mask_of(kWeight, kMomentum, kExpAvgSq, kLatent);
  static constexpr unsigned kOptional = mask_of(kLatent);
  static constexpr Noise kNoise = Noise::kNormal;

  struct Settings {
    double lr, beta1, beta2, temperature, num_data, floor, warmup;
    double force, scale, shape, threshold, last_threshold, tolerance;
  };

  Prior<V> prior;
  V root_lr, beta1, gain1, beta2, gain2, correction2, floor, noise_gain;
  V threshold, last_threshold, tolerance;
  bool adapting, noisy;

  SOFTLEAP_INLINE StochasticStep(const Settings& s, double step)
      : prior(s.force, s.scale, s.shape, 1 / s.num_data) {
    adapting = step <= s.warmup;
    noisy = s.temperature > 0;
    const double updates = adapting ? step : s.warmup;
    root_lr = splat<V>(sqrt(s.lr));
    beta1 = splat<V>(s.beta1);
    gain1 = splat<V>(1 - s.beta1);
    beta2 = splat<V>(s.beta2);
    gain2 = splat<V>(1 - s.beta2);
    correction2 = splat<V>(updates > 0 ? 1 / (1 - ::pow(s.beta2, updates)) : 0);
    floor = splat<V>(s.floor);
    noise_gain = splat<V>(sqrt(2 * s.temperature / s.num_data));
    threshold = splat<V>(s.threshold);
    last_threshold = splat<V>(s.last_threshold);
    tolerance = splat<V>(s.tolerance);
  }

  SOFTLEAP_INLINE bool needs_noise() const { return noisy; }

  // The stored latent, unless the weight is no longer its image: then someone has changed it.
  SOFTLEAP_INLINE V latent_of(V weight, V latent) const {
    const V gap = abs(soft_threshold(latent, last_threshold) - weight);
    return select(gap <= tolerance * abs(weight), latent,
                  weight + times_sign(last_threshold, weight));
  }

  template <int, class Element>
  SOFTLEAP_INLINE void apply(Element& e) const {
    const V grad = e.get(kGrad);
    V exp_avg_sq = e.get(kExpAvgSq);
    if (adapting) {
      exp_avg_sq = fma(gain2 * grad, grad, beta2 * exp_avg_sq);
      e.set(kExpAvgSq, exp_avg_sq);
    }
    const V step_size = root_lr / sqrt(sqrt(exp_avg_sq * correction2) + floor);

    const bool latent = e.has(kLatent);
    V position = latent ? latent_of(e.get(kWeight), e.get(kLatent)) : e.get(kWeight);
    V force = grad + prior.slope(position);
    if (latent) force = select(abs(position) <= last_threshold, splat<V>(0), force);

    V impulse = step_size * force;
    if (noisy) impulse = fma(noise_gain, e.noise(), impulse);
    const V momentum = fma(gain1, impulse, beta1 * e.get(kMomentum));
    position = position - step_size * momentum;
    e.set(kMomentum, momentum);
    if (latent) e.set(kLatent, position);
    e.set(kWeight, latent ? soft_threshold(position, threshold) : position);
  }
};

}  // namespace
}  // namespace softleap

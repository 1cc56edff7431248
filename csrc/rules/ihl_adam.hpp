// IHL-Adam: Adam on the gradient times (|param| + delta)^(1 - order) / order.
#pragma once

#include "rules/power.hpp"

namespace softleap {
namespace {

template <class V>
struct IhlAdam : Rule {
  static constexpr const char* kName = "ihl_adam";
  enum { kParam, kGrad, kExpAvg, kExpAvgSq, kMaxExpAvgSq, kOperands };
  static constexpr unsigned kWritten = mask_of(kParam, kExpAvg, kExpAvgSq, kMaxExpAvgSq);
  static constexpr unsigned kOptional = mask_of(kMaxExpAvgSq);
  static constexpr unsigned kOftenNarrow = mask_of(kExpAvg, kExpAvgSq, kMaxExpAvgSq);
  static constexpr int kStages = Power<V>::kStages + 1;

  SOFTLEAP_SETTINGS(lr, beta1, beta2, eps, weight_decay, decoupled, maximize, order, delta,
                    adam_moments);

  Power<V> power;
  V delta, inv_order, grad_gain, decay_gain, shrink;
  V gain1, beta2, gain2, eps, step_size;
  enum class Decay { kNone, kCoupled, kDecoupled } decay;
  bool fractional, adam_moments;

  SOFTLEAP_INLINE IhlAdam(const Settings& s, double step) : power(1 - s.order) {
    // The second bias correction moves from the denominator into eps and the step size.
    const double correction2 = sqrt(1 - ::pow(s.beta2, step));
    delta = splat<V>(s.delta);
    inv_order = splat<V>(1 / s.order);
    grad_gain = splat<V>((s.maximize != 0 ? -1 : 1) / s.order);
    decay_gain = splat<V>(s.weight_decay / s.order);
    shrink = splat<V>(1 - s.lr * s.weight_decay);
    gain1 = splat<V>(1 - s.beta1);
    beta2 = splat<V>(s.beta2);
    gain2 = splat<V>(1 - s.beta2);
    // No less than the root of a second moment that was flushed to zero.
    const double least_eps = Precision<V>::kIsDouble ? 0x1p-511 : 0x1p-63;
    eps = splat<V>(s.eps * correction2 > least_eps ? s.eps * correction2 : least_eps);
    step_size = splat<V>(-s.lr * correction2 / (1 - ::pow(s.beta1, step)));
    fractional = s.order != 1;
    decay = s.weight_decay == 0 ? Decay::kNone
            : s.decoupled != 0  ? Decay::kDecoupled
                                : Decay::kCoupled;
    adam_moments = s.adam_moments != 0 && fractional;
  }

  template <int Stage, class Element>
  SOFTLEAP_INLINE void apply(Element& e) const {
    if constexpr (Stage < Power<V>::kStages) {
      if (!fractional) return;
      const V base = Stage == 0 ? abs(e.get(kParam)) + delta : e.carried(0);
      e.carry(0, power.template apply<Stage>(base));
    } else {
      update(e);
    }
  }

  template <class Element>
  SOFTLEAP_INLINE void update(Element& e) const {
    V param = e.get(kParam);
    V grad = grad_gain * e.get(kGrad);
    if (decay == Decay::kCoupled) grad = fma(decay_gain, param, grad);
    if (decay == Decay::kDecoupled) param = param * shrink;
    if (fractional) grad = grad * e.carried(0);

    V exp_avg = e.get(kExpAvg), exp_avg_sq = e.get(kExpAvgSq);
    if (adam_moments) {
      exp_avg = exp_avg * factor(e);
      exp_avg_sq = exp_avg_sq * factor(e) * factor(e);
    }
    exp_avg = fma(gain1, grad - exp_avg, exp_avg);
    exp_avg_sq = fma(gain2 * grad, grad, beta2 * exp_avg_sq);
    e.set(kExpAvg, exp_avg);
    e.set(kExpAvgSq, exp_avg_sq);
    if (e.has(kMaxExpAvgSq)) {
      V peak = e.get(kMaxExpAvgSq);
      if (adam_moments) peak = peak * factor(e) * factor(e);
      exp_avg_sq = select(peak > exp_avg_sq, peak, exp_avg_sq);
      e.set(kMaxExpAvgSq, exp_avg_sq);
    }
    e.set(kParam, fma(step_size, exp_avg / (sqrt(exp_avg_sq) + eps), param));
  }

  // What takes moments that Adam gathered, in the plain gradient's units, into ours.
  template <class Element>
  SOFTLEAP_INLINE V factor(const Element& e) const {
    return e.carried(0) * inv_order;
  }
};

}  // namespace
}  // namespace softleap

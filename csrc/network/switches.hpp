// Exact moves that switch one spike-and-slab weight on or off (Green, 1995).
//
// A move looks only at the state in which the weight is zero. From there it takes a density q for
// the weight, and a guess at the odds that it is on. It proposes a birth with probability
// min(1, odds) and a death with min(1, 1 / odds). With
//
//     R(w) = posterior density at w / (posterior mass at 0 * odds * q(w)),
//
// a birth is accepted with probability min(1, R), and a death with min(1, 1 / R).
#pragma once

#include <cmath>

#include "network/network.hpp"
#include "table/keys.hpp"

namespace softleap::network {

class Uniforms {
 public:
  explicit Uniforms(u64 key) : key_(key) {}
  // Never 0 or 1.
  double operator()() { return (static_cast<double>(mix(key_, count_++) >> 12) + 0.5) * 0x1p-52; }

 private:
  u64 key_, count_ = 0;
};

// In the latent's measure, the spike has the mass 2 * threshold.
struct SpikeSlab {
  double scale, threshold, temperature;
};

// A logistic density, whose tails are as heavy as the slab's.
struct Proposal {
  double centre, width, odds;

  double draw(double uniform) const { return centre + width * std::log(uniform / (1 - uniform)); }
  double density(double value) const {
    const double tail = std::exp(-std::abs(value - centre) / width);
    return tail / (width * (1 + tail) * (1 + tail));
  }
};

// Whether the weight switched. `rise(w)` is the loss at w less the loss at 0.
template <class T, class Rise>
bool try_switch(T& weight, const SpikeSlab& prior, const Proposal& q, Uniforms& uniform,
                Rise rise) {
  const bool on = weight != 0;
  if (!(on ? uniform() * q.odds < 1 : uniform() < q.odds)) return false;
  const T value = on ? weight : static_cast<T>(q.draw(uniform()));
  const double energy = (rise(value) + std::abs(value) / prior.scale) / prior.temperature;
  const double log_ratio = -energy - std::log(2 * prior.threshold * q.odds * q.density(value));
  if (!(std::log(uniform()) < (on ? -log_ratio : log_ratio))) return false;
  weight = on ? T(0) : value;
  return true;
}

// For a single layer, a visit costs one pass over one feature, and a parabola through the loss
// makes the move nearly a Gibbs step.
template <class T>
class LinearSwitches {
 public:
  explicit LinearSwitches(const Model<T>& model) : rows_(model.rows), terms_(model.terms()) {
    const i64 size = (rows_.count + rows_.tile - 1) / rows_.tile * rows_.tile * rows_.outputs;
    for (State* state : {&now_, &other_}) {
      for (T** part : {&state->fit.outputs, &state->fit.slopes, &state->fit.curvatures}) {
        *part = buffers_.emplace_back(size);
      }
    }
  }

  void start(Network<T>& network, const T* values) {
    network_ = &network;
    network.evaluate(values, nullptr, Gradient::kNone, nullptr, other_.fit.outputs);
    shift(other_, 0, 0, now_);
  }

  double curvature(i64 element) const { return derivatives(now_, element).second; }

  void visit(T* weights, i64 element, const SpikeSlab& prior, Uniforms& uniform) {
    T& weight = weights[element];
    const bool on = weight != 0;
    if (on) shift(now_, element, -weight, other_);
    const auto [slope, curvature] = derivatives(on ? other_ : now_, element);
    const auto rise = [&](T value) {
      if (on) return now_.loss - other_.loss;
      shift(now_, element, value, other_);
      return other_.loss - now_.loss;
    };
    if (try_switch(weight, prior, parabola(slope, curvature, prior), uniform, rise)) {
      std::swap(now_, other_);
    }
  }

 private:
  struct State {
    Fit<T> fit;
    double loss;
  };

  // The slab is taken as a normal density of the same height at 0 and the same mass.
  static Proposal parabola(double slope, double curvature, const SpikeSlab& prior) {
    constexpr double kPi = 3.141592653589793, kWidthPerDeviation = 0.6, kMostLogOdds = 300;
    const double slab = prior.scale * prior.temperature, pull = slope / prior.temperature;
    const double variance = 1 / (curvature / prior.temperature + kPi / (2 * slab * slab));
    const double deviation = std::sqrt(variance);
    const double gain = std::exp(std::min(pull * pull * variance / 2, kMostLogOdds));
    const double odds = gain * deviation * std::sqrt(kPi / 2) / prior.threshold;
    return {-pull * variance, kWidthPerDeviation * deviation, odds};
  }

  std::pair<int, int> output_and_feature(i64 element) const {
    if (rows_.outputs == 1) return {0, static_cast<int>(element)};
    return {static_cast<int>(element / rows_.features), static_cast<int>(element % rows_.features)};
  }

  std::pair<double, double> derivatives(const State& state, i64 element) const {
    const auto [output, feature] = output_and_feature(element);
    std::pair<double, double> found;
    passes<T>().derivatives(rows_, state.fit, output, feature, found.first, found.second);
    return found;
  }

  void shift(const State& from, i64 element, T by, State& to) {
    const auto [output, feature] = output_and_feature(element);
    passes<T>().shift(rows_, from.fit.outputs, output, feature, by, network_->term_weights, to.fit,
                      terms_);
    to.loss = network_->loss_of(terms_);
  }

  const Rows<T>& rows_;
  Network<T>* network_ = nullptr;
  std::vector<Buffer<T>> buffers_;
  Buffer<double> terms_;
  State now_{}, other_{};
};

// For any other weight or gate, a visit costs one forward pass.
template <class T>
class BlindSwitches {
 public:
  explicit BlindSwitches(const Model<T>& model) : terms_(model.terms()) {}

  void start(Network<T>& network, const T* values) {
    network_ = &network;
    values_ = values;
    now_ = loss();
  }

  // How tightly the data pin the weight is not known, so widths from its mass's to the slab's
  // take turns at random.
  void visit(T& weight, T inv_mass, const SpikeSlab& prior, Uniforms& uniform) {
    const double widest = prior.scale * prior.temperature;
    const double narrowest = std::min<double>(std::sqrt(inv_mass), widest) / 4;
    const Proposal proposal{0, narrowest * std::pow(widest / narrowest, uniform()), 1};
    double other = 0;
    const auto rise = [&](T value) {
      const T kept = weight;
      weight = kept != 0 ? T(0) : value;
      other = loss();
      weight = kept;
      return kept != 0 ? now_ - other : other - now_;
    };
    if (try_switch(weight, prior, proposal, uniform, rise)) now_ = other;
  }

 private:
  double loss() {
    network_->evaluate(values_, terms_, Gradient::kNone, nullptr);
    return network_->loss_of(terms_);
  }

  Network<T>* network_ = nullptr;
  const T* values_ = nullptr;
  Buffer<double> terms_;
  double now_ = 0;
};

}  // namespace softleap::network

// One chain's proposal: switches, then a leapfrog trajectory. The rules' own kernels do the
// arithmetic, with the noise that they would get from Python. The decision is Python's.
#pragma once

#include <cstring>
#include <initializer_list>
#include <optional>

#include "cpu/dispatch.hpp"
#include "network/switches.hpp"

namespace softleap::network {

// A row of Hyperparameters.kernel_settings, and its threshold.
struct TensorPrior {
  double force, scale, shape, threshold;
};
constexpr double kSpikeSlabForce = 3;  // as in rules/prior.hpp

// What one transition asks of all chains.
struct Leap {
  u64 seed, attempt;
  i64 visits, steps;
  double temperature;
};

class Rules {
 public:
  const Kernel &lift = named("lift"), &draw_momentum = named("draw_momentum"),
               &leapfrog = named("leapfrog"), &energy = named("energy");

 private:
  static const Kernel& named(const char* name) {
    const Kernel* kernel = kernels();
    while (std::strcmp(kernel->name, name) != 0) ++kernel;
    return *kernel;
  }
};

template <class T>
class alignas(kLineBytes) Trajectory {
 public:
  static constexpr int kSums = 3;  // of the energy rule

  Trajectory(const Model<T>& model, int chain)
      : network(model),
        start(model.size),
        position(model.size),
        grad(model.size),
        inv_mass(model.size),
        priors(model.sampled),
        model_(model),
        chain_(chain),
        momentum_(model.size),
        latent_(model.size),
        unit_(model.size),
        reach_(model.size),
        push_(model.size),
        product_(model.size),
        blind_(model) {
    std::fill_n(static_cast<T*>(reach_), model.size, T(1));
    std::fill_n(static_cast<T*>(inv_mass), model.size, T(1));
    const Span& last = model.tensors[model.sampled - 1];
    moving_ = last.offset + Buffer<T>::padded(last.size);
    std::fill(inv_mass + moving_, inv_mass + model.size, T(0));
  }

  Network<T> network;
  Buffer<T> start, position, grad, inv_mass;
  std::vector<TensorPrior> priors;
  double step_size = 0;

  // `root` is the square root of the inverse mass, in units of its diagonal's. Null for none.
  void set_root(const T* root) {
    dense_ = root != nullptr;
    if (!dense_) return;
    if (!root_) root_.emplace(moving_ * moving_);
    for (int t = 0; t < model_.sampled; ++t) {
      for (i64 i = 0; i < model_.tensors[t].size; ++i) {
        const i64 place = model_.tensors[t].offset + i;
        T* row = *root_ + place * moving_;
        for (int u = 0; u < model_.sampled; root += model_.tensors[u++].size) {
          std::copy_n(root, model_.tensors[u].size, row + model_.tensors[u].offset);
        }
        unit_[place] = std::sqrt(inv_mass[place]);
        reach_[place] = unit_[place] * std::sqrt(std::inner_product(row, row + moving_, row, T(0)));
      }
    }
  }

  // Allocates, so that nothing can fail inside a parallel region.
  LinearSwitches<T>& linear_switches() { return linear_ ? *linear_ : linear_.emplace(model_); }

  // Visits [first, last) of the leap's, in a cycle over the sparse weights from a random place.
  void switch_weights(const Leap& leap, i64 first, i64 last) {
    i64 total = 0;
    for (int t = 0; t < model_.sampled; ++t) total += may_switch(t) ? model_.tensors[t].size : 0;
    if (total == 0 || first >= last) return;
    if (first == 0) {
      uniform_ = Uniforms(mix(mix(stream_of(leap.seed, "switch"), chain_), leap.attempt));
      origin_ = static_cast<i64>(uniform_() * total);
      started_ = -1;
    }
    i64 element = (origin_ + first) % total;
    for (int t = 0; first < last; t = (t + 1) % model_.sampled) {
      if (!may_switch(t)) continue;
      const Span& span = model_.tensors[t];
      const SpikeSlab prior{priors[t].scale, priors[t].threshold, leap.temperature};
      const bool linear = is_linear(t);
      for (; element < span.size && first < last; ++element, ++first) {
        if (started_ != linear)
          linear ? linear_->start(network, start) : blind_.start(network, start);
        started_ = linear;
        const i64 place = span.offset + element;
        linear ? linear_->visit(start + span.offset, element, prior, uniform_)
               : blind_.visit(start[place], inv_mass[place], prior, uniform_);
      }
      element -= span.size;
    }
  }

  // Draws latents and momenta. `sums` gets each tensor's energy sums, `stride` apart.
  void begin(const Rules& rules, const Leap& leap, double* terms, double* sums, i64 stride) {
    std::copy_n(static_cast<T*>(start), model_.size, static_cast<T*>(position));
    std::fill_n(static_cast<T*>(momentum_), moving_, T(0));
    for (int t = 0; t < model_.sampled; ++t) {
      double kinetic = 0;
      apply(rules, rules.draw_momentum, leap, t, {momentum_, mass()}, &kinetic, &kinetic);
      if (!is_sparse(t)) continue;
      const Span& span = model_.tensors[t];
      if (!holds_zeros(leap, t)) {
        apply(rules, rules.lift, leap, t, {latent_, position}, &priors[t].threshold);
        continue;
      }
      // With no momentum and a dead zone of no width, a zero stays where it is.
      for (i64 i = span.offset; i < span.offset + span.size; ++i) {
        latent_[i] = position[i];
        if (position[i] == 0) momentum_[i] = 0;
      }
    }
    // Elsewhere a zero is an accident, and its gradient is needed.
    const int inputs = model_.gates >= 0 ? model_.gates : model_.layers[0].weight;
    gradient_ = is_sparse(inputs) ? Gradient::kOfLiveInputs : Gradient::kWhole;
    // Each step across a kink adds an error, and the errors of a long trajectory pile up. With
    // the kinks rounded in the force alone, only its two ends differ from the true energy.
    bool dense_inputs = model_.gates < 0;
    for (int t = 0; t < model_.sampled; ++t) dense_inputs &= !is_sparse(t);
    rounded_ = network.round_kinks(inv_mass, dense_inputs ? kRoundedSteps * step_size : 0);
    evaluate(terms);
    sum_energy(rules, leap, sums, stride);
  }

  // Steps [first, last) of the leap's. The last of all gives the terms.
  void integrate(const Rules& rules, const Leap& leap, i64 first, i64 last, double* terms) {
    for (i64 step = first; step < last; ++step) {
      kick_and_drift(rules, leap, step == 0 ? 0.5 : 1, step_size);
      evaluate(step == leap.steps - 1 ? terms : nullptr);
    }
  }

  void finish(const Rules& rules, const Leap& leap, double* sums, i64 stride) {
    kick_and_drift(rules, leap, 0.5, 0);
    sum_energy(rules, leap, sums, stride);
  }

 private:
  static constexpr double kRoundedSteps = 3;

  // The force's gradient, and the true terms if they are wanted.
  void evaluate(double* terms) {
    if (terms && rounded_) {
      network.round_kinks(inv_mass, 0);
      network.evaluate(position, terms, Gradient::kNone, nullptr);
      network.round_kinks(inv_mass, kRoundedSteps * step_size);
    }
    network.evaluate(position, rounded_ ? nullptr : terms, gradient_, grad);
  }

  bool is_sparse(int t) const { return t < model_.sampled && priors[t].force == kSpikeSlabForce; }
  bool may_switch(int t) const { return is_sparse(t) && priors[t].threshold > 0; }
  bool is_linear(int t) const { return model_.is_single_layer() && t == model_.layers[0].weight; }

  // Where switches are nearly Gibbs steps, coasting through the dead zone would add only errors.
  bool holds_zeros(const Leap& leap, int t) const {
    return leap.visits > 0 && may_switch(t) && is_linear(t);
  }

  // Under a dense mass the momentum is kept whitened.
  T* mass() const { return dense_ ? nullptr : static_cast<T*>(inv_mass); }

  void apply(const Rules& rules, const Kernel& kernel, const Leap& leap, int t,
             std::initializer_list<T*> operands, const double* settings,
             double* sums = nullptr) const {
    const Span& span = model_.tensors[t];
    Segment segment{};
    segment.is_double = sizeof(T) == sizeof(double);
    int k = 0;
    for (T* operand : operands) {
      if (operand) {
        segment.data[k] = operand + span.offset;
        segment.format[k] = segment.is_double ? Format::kFloat64 : Format::kFloat32;
      }
      ++k;
    }
    // Without noise the gaps' zeros stay zeros, and whole lines need no staging.
    const bool noisy = &kernel == &rules.lift || &kernel == &rules.draw_momentum;
    segment.size = noisy ? span.size : Buffer<T>::padded(span.size);
    segment.settings = settings;
    segment.step = leap.attempt;
    if (noisy) set_keys(segment, stream_of(leap.seed, kernel.name), chain_, t);
    kernel.run(segment, 0, segment.size, sums);
  }

  void kick_and_drift(const Rules& rules, const Leap& leap, double share, double drift) {
    const double kick = step_size / leap.temperature, gamma = kick * step_size / 2;
    if (dense_) return kick_and_drift_densely(rules, leap, share * kick, drift);
    for (int t = 0; t < model_.sampled; ++t) {
      const auto [force, scale, shape, zone] = priors[t];
      const double threshold = holds_zeros(leap, t) ? 0 : zone;
      const double settings[] = {share * kick, drift, 1, gamma, force, scale, shape, threshold};
      T* latent = is_sparse(t) ? static_cast<T*>(latent_) : nullptr;
      apply(rules, rules.leapfrog, leap, t, {position, grad, momentum_, inv_mass, latent},
            settings);
    }
  }

  // As mcmc/dense_momentum.py does it: the rule gives only the prior's part of the kick.
  void kick_and_drift_densely(const Rules& rules, const Leap& leap, double kick, double drift) {
    const int size = static_cast<int>(moving_);
    for (int i = 0; i < size; ++i) push_[i] = T(-kick) * grad[i];
    for (int t = 0; t < model_.sampled; ++t) {
      const auto [force, scale, shape, zone] = priors[t];
      const double settings[] = {kick, 0, 0, step_size * scale, force, scale, shape, zone};
      apply(rules, rules.leapfrog, leap, t, {position, grad, push_, reach_, nullptr}, settings);
    }
    for (int i = 0; i < size; ++i) push_[i] *= unit_[i];
    passes<T>().multiply(*root_, size, push_, product_);
    for (int i = 0; i < size; ++i) momentum_[i] += product_[i];
    if (drift == 0) return;
    passes<T>().multiply(*root_, size, momentum_, product_);
    for (int i = 0; i < size; ++i) position[i] += T(drift) * unit_[i] * product_[i];
  }

  void sum_energy(const Rules& rules, const Leap& leap, double* sums, i64 stride) const {
    for (int t = 0; t < model_.sampled; ++t) {
      const double settings[] = {priors[t].force, priors[t].scale, priors[t].shape};
      double own[kSums] = {};
      apply(rules, rules.energy, leap, t, {position, momentum_, mass()}, settings, own);
      std::copy_n(own, kSums, sums + t * stride);
    }
  }

  const Model<T>& model_;
  int chain_;
  i64 moving_;  // the length of the sampled tensors' part of the vector
  Buffer<T> momentum_, latent_;
  // For a dense mass: the root of inv_mass, each weight's typical speed, and scratch.
  Buffer<T> unit_, reach_, push_, product_;
  std::optional<Buffer<T>> root_;
  bool dense_ = false, rounded_ = false;
  Gradient gradient_ = Gradient::kWhole;
  std::optional<LinearSwitches<T>> linear_;
  BlindSwitches<T> blind_;
  Uniforms uniform_{0};
  i64 origin_ = 0;
  int started_ = -1;  // whether the switches that know the present loss are the linear ones
};

}  // namespace softleap::network

// One chain's loss and gradient, as functions of a flat vector that holds all the tensors.
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

#include "network/passes.hpp"

namespace softleap::network {

const PassTable& selected_passes();

// Zeros on cache lines of their own: vectors are aligned, and threads never share a line.
template <class T>
class Buffer {
 public:
  static constexpr i64 kLine = kLineBytes / sizeof(T);
  static i64 padded(i64 size) { return (size + kLine - 1) / kLine * kLine; }

  explicit Buffer(i64 size = 0)
      : data_(static_cast<T*>(::operator new(sizeof(T) * padded(size) + kGapBytes, kAlignment))) {
    std::fill_n(data_.get(), padded(size), T(0));
  }

  operator T*() const { return data_.get(); }

 private:
  // The processor reads ahead past a buffer's end, and would take lines from another thread.
  static constexpr size_t kGapBytes = 3072;
  static constexpr std::align_val_t kAlignment{kLineBytes};
  struct Free {
    void operator()(T* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<T, Free> data_;
};

// Where a tensor lies in the flat vector. Each starts on a cache line, and zeros fill the gaps.
struct Span {
  i64 offset, size;
};

struct Dense {
  int inputs, outputs;
  int weight, bias;  // tensors; the bias may be -1
  Activation activation;
};

// What all chains share.
template <class T>
struct Model {
  Rows<T> rows;
  std::vector<Dense> layers;
  int gates;                 // the tensor that multiplies the inputs, or -1
  std::vector<int> gate_of;  // for each feature
  std::vector<Span> tensors;
  int sampled;  // the tensors after this many are constants
  i64 size;
  std::vector<double> mean_squares;  // of the features
  std::vector<int> counting;         // 0, 1, 2, ...

  int terms() const { return rows.likelihood == Likelihood::kGaussian ? rows.outputs : 1; }
  bool is_single_layer() const { return layers.size() == 1 && gates < 0; }
};

template <class T>
const Passes<T>& passes() {
  if constexpr (sizeof(T) == sizeof(float)) {
    return selected_passes().narrow;
  } else {
    return selected_passes().wide;
  }
}

enum class Gradient {
  kNone,
  kWhole,
  kOfLiveInputs,  // leaves 0 for features that zeros have switched off, and skips their work
};

template <class T>
class Network {
 public:
  explicit Network(const Model<T>& model)
      : model_(model),
        folded_(model.tensors[model.layers[0].weight].size),
        folded_grad_(model.tensors[model.layers[0].weight].size),
        live_(model.rows.features),
        terms_(model.terms()) {
    for (const Dense& dense : model.layers) {
      Layer<T> layer{};
      layer.inputs = dense.inputs;
      layer.outputs = dense.outputs;
      layer.activation = dense.activation;
      layer.reads = model.counting.data();
      layer.values = scratch_.emplace_back(i64{dense.outputs} * model.rows.tile);
      layer.slopes = scratch_.emplace_back(i64{dense.outputs} * model.rows.tile);
      layer.partials = scratch_.emplace_back(Buffer<T>::kLine * dense.outputs * (dense.inputs + 1));
      layers_.push_back(layer);
    }
  }

  const double* term_weights = nullptr;

  // `terms` may be null. `grad` is laid out like `values`.
  void evaluate(const T* values, double* terms, Gradient gradient, T* grad, T* outputs = nullptr) {
    for (size_t l = 0; l < layers_.size(); ++l) {
      const Dense& dense = model_.layers[l];
      layers_[l].weight = part(values, dense.weight);
      layers_[l].weight_grad = part(grad, dense.weight);
      layers_[l].bias = part(values, dense.bias);
      layers_[l].bias_grad = part(grad, dense.bias);
    }
    const T *weight = layers_[0].weight, *gates = part(values, model_.gates);
    T* weight_grad = layers_[0].weight_grad;
    const bool folded = fold(gates, gradient == Gradient::kWhole);
    double* own_terms = terms ? static_cast<double*>(terms_) : nullptr;
    passes<T>().run({&model_.rows, layers_.data(), static_cast<int>(layers_.size()), term_weights,
                     own_terms, gradient != Gradient::kNone, outputs});
    if (terms) std::copy_n(own_terms, model_.terms(), terms);
    if (folded && gradient != Gradient::kNone) {
      unfold(weight, gates, weight_grad, part(grad, model_.gates));
    }
  }

  // Rounds each ReLU over the distance that its input moves in `time`. Returns whether any is.
  bool round_kinks(const T* inv_mass, double time) {
    constexpr double kHiddenMeanSquare = 0.25;
    bool any = false;
    for (size_t l = 0; l < layers_.size(); ++l) {
      const Dense& dense = model_.layers[l];
      layers_[l].rounding = 0;
      if (time == 0 || dense.activation.function != Function::kRelu) continue;
      const T *weight = part(inv_mass, dense.weight), *bias = part(inv_mass, dense.bias);
      double sum = bias ? std::accumulate(bias, bias + dense.outputs, 0.0) : 0;
      for (int o = 0; o < dense.outputs; ++o) {
        for (int i = 0; i < dense.inputs; ++i) {
          sum += *weight++ * (l == 0 ? model_.mean_squares[i] : kHiddenMeanSquare);
        }
      }
      layers_[l].rounding = static_cast<T>(time * std::sqrt(sum / dense.outputs));
      any = true;
    }
    return any;
  }

  double loss_of(const double* terms) const {
    return std::inner_product(terms, terms + model_.terms(), term_weights, 0.0);
  }

 private:
  template <class Value>
  Value* part(Value* flat, int tensor) const {
    return flat && tensor >= 0 ? flat + model_.tensors[tensor].offset : nullptr;
  }

  // Gives the first layer only the features that reach it, with their gates in its weights.
  bool fold(const T* gates, bool all) {
    Layer<T>& first = layers_[0];
    const i64 features = model_.rows.features;
    first.inputs = static_cast<int>(features);
    first.reads = model_.counting.data();
    if (all && !gates) return false;
    int count = 0;
    for (int i = 0; i < features; ++i) {
      bool live = all || (gates && gates[model_.gate_of[i]] != 0);
      for (int o = 0; !gates && !live && o < first.outputs; ++o) {
        live = first.weight[o * features + i] != 0;
      }
      live_[count] = i;
      count += live;
    }
    if (count == features && !gates) return false;
    for (i64 k = 0; k < count; ++k) {
      const T gate = gates ? gates[model_.gate_of[live_[k]]] : T(1);
      for (i64 o = 0; o < first.outputs; ++o) {
        folded_[o * count + k] = gate * first.weight[o * features + live_[k]];
      }
    }
    first.inputs = count;
    first.reads = live_;
    first.weight = folded_;
    first.weight_grad = folded_grad_;
    return true;
  }

  void unfold(const T* weight, const T* gates, T* weight_grad, T* gate_grad) const {
    const Layer<T>& first = layers_[0];
    const i64 features = model_.rows.features;
    std::fill_n(weight_grad, features * first.outputs, T(0));
    if (gates) std::fill_n(gate_grad, model_.tensors[model_.gates].size, T(0));
    for (i64 k = 0; k < first.inputs; ++k) {
      const int feature = live_[k];
      const T gate = gates ? gates[model_.gate_of[feature]] : T(1);
      T along = 0;
      for (i64 o = 0; o < first.outputs; ++o) {
        const T grad = folded_grad_[o * first.inputs + k];
        weight_grad[o * features + feature] = gate * grad;
        along += weight[o * features + feature] * grad;
      }
      if (gates) gate_grad[model_.gate_of[feature]] += along;
    }
  }

  const Model<T>& model_;
  std::vector<Buffer<T>> scratch_;
  std::vector<Layer<T>> layers_;
  Buffer<T> folded_, folded_grad_;
  Buffer<int> live_;
  Buffer<double> terms_;
};

}  // namespace softleap::network

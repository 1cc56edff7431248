// Passes of a stack of dense layers over all the data: what each instruction set provides.
// Plain data only, so that no library template is compiled for one set and linked for another.
#pragma once

#include "rules/segment.hpp"

namespace softleap::network {

constexpr int kLineBytes = 64;   // no vector is longer
constexpr int kTileBytes = 512;  // of one feature, for the rows that go through the layers together

enum class Function {
  kNone,
  kRelu,
  kClamp,
  kLeakyRelu,
  kElu,
  kGelu,
  kGeluTanh,
  kSilu,
  kTanh,
  kSigmoid,
  kHardswish,
  kSoftplus
};

struct Activation {
  Function function;
  double first, second;  // its settings, as in layers/kinds.py
};

enum class Likelihood { kGaussian, kBernoulli, kCategorical };

// The data, with rows along the vector lanes. Padding has a weight of 0.
template <class T>
struct Rows {
  Likelihood likelihood;
  i64 count;  // padded to whole cache lines
  int tile, features, outputs;
  const T* inputs;   // (tiles, features, tile)
  const T* targets;  // (tiles, outputs, tile); categorical ones are one-hot
  const T* weights;  // (tiles, tile)
};

template <class T>
struct alignas(kLineBytes) Layer {  // each chain writes to its own at every step
  int inputs, outputs;
  Activation activation;
  T rounding;        // if positive, a parabola replaces a ReLU within this distance of its kink
  const int* reads;  // which row of the tile below each input is
  const T *weight, *bias;  // the bias may be null
  T *weight_grad, *bias_grad;
  T *values, *slopes;  // (outputs, tile): the activation's results and derivatives
  T* partials;         // a cache line for each weight and bias: its gradient, lane by lane
};

template <class T>
struct Pass {
  const Rows<T>* rows;
  const Layer<T>* layers;
  int depth;
  const double* term_weights;
  double* terms;  // each Gaussian column's squared errors, or the one loss; may be null
  bool gradient;
  T* outputs;  // receives them, shaped like the targets; may be null
};

// A single layer's outputs, and the loss's first two derivatives by each. Shaped like the targets.
template <class T>
struct Fit {
  T *outputs, *slopes, *curvatures;
};

template <class T>
struct Passes {
  void (*run)(const Pass<T>& pass);
  // Writes the fit that results if one weight grows `by` so much, and the terms.
  void (*shift)(const Rows<T>& rows, const T* outputs, int output, int feature, T by,
                const double* term_weights, const Fit<T>& fit, double* terms);
  // The loss's first two derivatives by one weight.
  void (*derivatives)(const Rows<T>& rows, const Fit<T>& fit, int output, int feature,
                      double& slope, double& curvature);
  // For a symmetric matrix whose size is whole cache lines.
  void (*multiply)(const T* matrix, int size, const T* vector, T* product);
};

struct PassTable {
  Passes<float> narrow;
  Passes<double> wide;
};

}  // namespace softleap::network

// Takes the rows through the layers and back, a tile at a time. Compiled for each instruction set.
#include "network/likelihoods.hpp"

namespace softleap::network {
namespace {

template <class T, class Body>
SOFTLEAP_INLINE void for_tiles(const Rows<T>& rows, Body body) {
  for (i64 first = 0; first < rows.count; first += rows.tile) {
    const i64 count = rows.count - first < rows.tile ? rows.count - first : rows.tile;
    body(first, Tile{rows.tile, static_cast<int>(count / Batch<T>::size)});
  }
}

template <class T>
void clear_terms(const Rows<T>& rows, double* terms) {
  const int count = rows.likelihood == Likelihood::kGaussian ? rows.outputs : 1;
  if (terms) std::memset(terms, 0, count * sizeof(double));
}

template <class T>
void run(const Pass<T>& pass) {
  const Rows<T>& rows = *pass.rows;
  const Layer<T>*const layers = pass.layers, &last = layers[pass.depth - 1];
  clear_terms(rows, pass.terms);
  for_tiles(rows, [&](i64 first, Tile tile) {
    const auto below = [&](int l) {
      return l == 0 ? rows.inputs + first * rows.features : layers[l - 1].values;
    };
    for (int l = 0; l < pass.depth; ++l) {
      forward(layers[l], below(l), tile);
      activate(layers[l], tile);
    }
    if (pass.outputs) {
      const size_t bytes = sizeof(T) * rows.outputs * rows.tile;
      std::memcpy(pass.outputs + first * rows.outputs, last.values, bytes);
    }
    score(rows, first, tile, pass.term_weights, {last.values, last.values, nullptr}, pass.terms);
    for (int l = pass.depth - 1; pass.gradient && l >= 0; --l) {
      accumulate(layers[l], below(l), tile, first == 0);
      if (l > 0) backward(layers[l], layers[l - 1], tile);
    }
  });
  for (int l = 0; pass.gradient && l < pass.depth; ++l) {
    const Layer<T>& layer = layers[l];
    const i64 size = i64{layer.outputs} * layer.inputs;
    sum_lanes(layer.partials, size, layer.weight_grad);
    if (layer.bias)
      sum_lanes(layer.partials + size * Batch<T>::size, layer.outputs, layer.bias_grad);
  }
}

template <class T>
void shift(const Rows<T>& rows, const T* outputs, int output, int feature, T by,
           const double* term_weights, const Fit<T>& fit, double* terms) {
  using V = Batch<T>;
  clear_terms(rows, terms);
  for_tiles(rows, [&](i64 first, Tile tile) {
    const i64 start = first * rows.outputs;
    const T* inputs = rows.inputs + first * rows.features + feature * tile.stride;
    for (int o = 0; o < rows.outputs; ++o) {
      const V factor(o == output ? by : T(0));
      for (i64 row = 0; row < tile.vectors * i64{V::size}; row += V::size) {
        const i64 place = start + o * tile.stride + row;
        fma(factor, load(inputs + row), load(outputs + place)).store_unaligned(fit.outputs + place);
      }
    }
    const Fit<T> part{fit.outputs + start, fit.slopes + start, fit.curvatures + start};
    score(rows, first, tile, term_weights, part, terms);
  });
}

template <class T>
void derivatives(const Rows<T>& rows, const Fit<T>& fit, int output, int feature, double& slope,
                 double& curvature) {
  using V = Batch<T>;
  V slopes(0), curvatures(0);
  for_tiles(rows, [&](i64 first, Tile tile) {
    const T* inputs = rows.inputs + first * rows.features + feature * tile.stride;
    const i64 start = first * rows.outputs + output * tile.stride;
    for (i64 row = 0; row < tile.vectors * i64{V::size}; row += V::size) {
      const V input = load(inputs + row);
      slopes = fma(input, load(fit.slopes + start + row), slopes);
      curvatures = fma(input * input, load(fit.curvatures + start + row), curvatures);
    }
  });
  slope = xsimd::reduce_add(slopes);
  curvature = xsimd::reduce_add(curvatures);
}

template <class T>
void multiply(const T* matrix, int size, const T* vector, T* product) {
  using V = Batch<T>;
  combine<T>(
      Tile{size, static_cast<int>(size / V::size)}, 1, size, [](int) { return T(0); },
      [=](int, int i) { return vector[i]; }, [=](i64 i) { return matrix + i * size; },
      [=](i64 place, V sum) { sum.store_unaligned(product + place); });
}

template <class T>
constexpr Passes<T> kPasses{run<T>, shift<T>, derivatives<T>, multiply<T>};

}  // namespace

extern const PassTable SOFTLEAP_PASSES{kPasses<float>, kPasses<double>};

}  // namespace softleap::network

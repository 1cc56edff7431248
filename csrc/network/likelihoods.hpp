// The named likelihoods on one tile of rows: their terms, and their derivatives by the outputs.
#pragma once

#include "network/activations.hpp"

namespace softleap::network {
namespace {

template <class T>
struct Scoring {
  Tile tile;
  int outputs;
  const T *targets, *weights;
  const double* term_weights;
  Fit<T> fit;     // the slopes may be the outputs themselves, and the curvatures null
  double* terms;  // added to; may be null

  SOFTLEAP_INLINE i64 end() const { return tile.vectors * Batch<T>::size; }

  SOFTLEAP_INLINE void put(i64 place, Batch<T> slope, Batch<T> curvature) const {
    slope.store_unaligned(fit.slopes + place);
    if (fit.curvatures) curvature.store_unaligned(fit.curvatures + place);
  }

  // Only a tile's few values meet in each lane before the sum goes on in float64.
  SOFTLEAP_INLINE void add(int term, Batch<T> sum) const {
    if (!terms) return;
    alignas(kLineBytes) T lanes[Batch<T>::size];
    sum.store_aligned(lanes);
    double total = 0;
    for (const T lane : lanes) total += lane;
    terms[term] += total;
  }
};

template <class T>
void score_gaussian(const Scoring<T> s) {
  using V = Batch<T>;
  for (int o = 0; o < s.outputs; ++o) {
    const V precision = splat<V>(2 * s.term_weights[o]);
    V sum(0);
    for (i64 row = 0; row < s.end(); row += V::size) {
      const i64 place = o * s.tile.stride + row;
      const V error = load(s.fit.outputs + place) - load(s.targets + place);
      const V weight = load(s.weights + row), weighted = weight * error;
      sum = fma(weighted, error, sum);
      s.put(place, precision * weighted, precision * weight);
    }
    s.add(o, sum);
  }
}

template <class T>
void score_bernoulli(const Scoring<T> s) {
  using V = Batch<T>;
  const V factor = splat<V>(s.term_weights[0]);
  for (int o = 0; o < s.outputs; ++o) {
    V sum(0);
    for (i64 row = 0; row < s.end(); row += V::size) {
      const i64 place = o * s.tile.stride + row;
      const V logit = load(s.fit.outputs + place), target = load(s.targets + place);
      const V weight = load(s.weights + row), scaled = factor * weight;
      const Logistic<V> link(logit);
      if (s.terms) sum = fma(weight, fma(-target, logit, link.softplus(logit)), sum);
      s.put(place, scaled * (link.sigmoid - target), scaled * link.slope());
    }
    s.add(0, sum);
  }
}

template <class T>
void score_categorical(const Scoring<T> s) {
  using V = Batch<T>;
  const V factor = splat<V>(s.term_weights[0]);
  const i64 stride = s.tile.stride, end = s.outputs * stride;
  V sum(0);
  for (i64 row = 0; row < s.end(); row += V::size) {
    V top = load(s.fit.outputs + row), total(0), loss(0);
    for (i64 place = row; place < end; place += stride) top = max(top, load(s.fit.outputs + place));
    for (i64 place = row; place < end; place += stride) {
      const V gap = top - load(s.fit.outputs + place), odds = decay(gap);
      loss = fma(load(s.targets + place), gap, loss);
      total += odds;
      odds.store_unaligned(s.fit.slopes + place);
    }
    const V weight = load(s.weights + row), scaled = factor * weight, inverse = V(1) / total;
    sum = fma(weight, fma(log2(total), splat<V>(kLn2), loss), sum);
    for (i64 place = row; place < end; place += stride) {
      const V share = load(s.fit.slopes + place) * inverse;
      s.put(place, scaled * (share - load(s.targets + place)), scaled * fma(-share, share, share));
    }
  }
  s.add(0, sum);
}

// `first` is the tile's first row, and `fit` the tile's own part.
template <class T>
SOFTLEAP_INLINE void score(const Rows<T>& rows, i64 first, Tile tile, const double* term_weights,
                           const Fit<T>& fit, double* terms) {
  const T *targets = rows.targets + first * rows.outputs, *weights = rows.weights + first;
  const Scoring<T> scoring{tile, rows.outputs, targets, weights, term_weights, fit, terms};
  if (rows.likelihood == Likelihood::kGaussian) return score_gaussian(scoring);
  if (rows.likelihood == Likelihood::kBernoulli) return score_bernoulli(scoring);
  score_categorical(scoring);
}

}  // namespace
}  // namespace softleap::network

// The activations and their derivatives, as torch defines them.
#pragma once

#include "network/products.hpp"

namespace softleap::network {
namespace {

constexpr double kLog2E = 1.4426950408889634, kLn2 = 0.6931471805599453;

// exp(-abs(x)), which stops falling at 2e-35.
template <class V>
SOFTLEAP_INLINE V decay(V x) {
  return exp2_of_product(min(abs(x), V(80)), splat<V>(-kLog2E));
}

template <class V>
struct Logistic {
  V tail, sigmoid;

  SOFTLEAP_INLINE explicit Logistic(V x)
      : tail(decay(x)), sigmoid(select(x < V(0), tail, V(1)) / (V(1) + tail)) {}

  SOFTLEAP_INLINE V slope() const { return fma(-sigmoid, sigmoid, sigmoid); }
  SOFTLEAP_INLINE V softplus(V x) const {
    return fma(log2(V(1) + tail), splat<V>(kLn2), max(x, V(0)));
  }
};

template <class V>
struct Activated {
  V value, slope;
};

template <class T, class Formula>
SOFTLEAP_INLINE void activate_with(const Layer<T>& layer, Tile tile, Formula formula) {
  T *values = layer.values, *slopes = layer.slopes;
  const i64 end = tile.vectors * Batch<T>::size;
  for (int o = layer.outputs; o > 0; --o, values += tile.stride, slopes += tile.stride) {
    for (i64 place = 0; place < end; place += Batch<T>::size) {
      const Activated<Batch<T>> result = formula(load(values + place));
      result.value.store_unaligned(values + place);
      result.slope.store_unaligned(slopes + place);
    }
  }
}

template <class T>
void activate(const Layer<T>& layer, Tile tile) {
  using V = Batch<T>;
  using Result = Activated<V>;
  const V first = splat<V>(layer.activation.first), second = splat<V>(layer.activation.second);
  const V zero(0), one(1), half(0.5);
  const auto with = [&](auto formula) { activate_with(layer, tile, formula); };
  switch (layer.activation.function) {
    case Function::kNone:
    case Function::kRelu:
      return;
    case Function::kClamp:
      return with([=](V x) {
        return Result{min(max(x, first), second), select((x > first) & (x < second), one, zero)};
      });
    case Function::kLeakyRelu:
      return with([=](V x) {
        const V slope = select(x > zero, one, first);
        return Result{slope * x, slope};
      });
    case Function::kElu:
      return with([=](V x) {
        const V slope = first * decay(x);
        return Result{select(x > zero, x, slope - first), select(x > zero, one, slope)};
      });
    case Function::kGelu:
      return with([=](V x) {
        const V share = fma(xsimd::erf(x * splat<V>(0.7071067811865476)), half, half);
        const V density = decay(half * x * x) * splat<V>(0.3989422804014327);
        return Result{x * share, fma(x, density, share)};
      });
    case Function::kGeluTanh:
      return with([=](V x) {
        const V linear = splat<V>(1.5957691216057308), cubic = linear * splat<V>(0.044715) * x * x;
        const Logistic<V> gate(x * (linear + cubic));
        const V rate = fma(V(3), cubic, linear);
        return Result{x * gate.sigmoid, fma(x * rate, gate.slope(), gate.sigmoid)};
      });
    case Function::kSilu:
      return with([=](V x) {
        const Logistic<V> gate(x);
        return Result{x * gate.sigmoid, fma(x, gate.slope(), gate.sigmoid)};
      });
    case Function::kTanh:
      return with([=](V x) {
        const V tail = decay(x + x), value = copysign((one - tail) / (one + tail), x);
        return Result{value, fma(-value, value, one)};
      });
    case Function::kSigmoid:
      return with([=](V x) {
        const Logistic<V> gate(x);
        return Result{gate.sigmoid, gate.slope()};
      });
    case Function::kHardswish:
      return with([=](V x) {
        const V sixth = x * splat<V>(1.0 / 6), gate = min(max(sixth + half, zero), one);
        return Result{x * gate, gate + select(abs(x) < V(3), sixth, zero)};
      });
    case Function::kSoftplus:
      return with([=, inverse = one / first](V x) {
        const V scaled = first * x;
        const Logistic<V> gate(scaled);
        return Result{select(scaled > second, x, gate.softplus(scaled) * inverse),
                      select(scaled > second, one, gate.sigmoid)};
      });
  }
}

}  // namespace
}  // namespace softleap::network

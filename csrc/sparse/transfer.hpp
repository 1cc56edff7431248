// Between a tensor, which has one example after another, and planes, which have them in the lanes.
#pragma once

#include "sparse/lanes.hpp"

namespace softleap::sparse {
namespace {

// A sum of squares is finite only if every value is, with room to spare.
SOFTLEAP_INLINE bool is_finite(Floats squares) { return xsimd::all(squares < Floats(INFINITY)); }

Floats load_first(const float* values, i64 count) {
  float padded[kLanes] = {};
  std::memcpy(padded, values, count * sizeof(float));
  return load(padded);
}

bool is_moderate(const float* values, i64 count) {
  Floats even(0.f), odd(0.f);
  for (; count >= 2 * kLanes; count -= 2 * kLanes, values += 2 * kLanes) {
    even = fma(load(values), load(values), even);
    odd = fma(load(values + kLanes), load(values + kLanes), odd);
  }
  float rest = 0;
  for (i64 i = 0; i < count; ++i) rest += values[i] * values[i];
  return is_finite(even + odd + Floats(rest));
}

// `Whole` says that there are kLanes of both examples and features.
template <bool Whole>
SOFTLEAP_INLINE Floats square_in(const float* from, i64 stride, int examples, int features,
                                 const int* places, float* planes) {
  Floats square[kLanes], squares[2] = {Floats(0.f), Floats(0.f)};
  SOFTLEAP_UNROLL_ALL
  for (int i = 0; i < kLanes; ++i) {
    square[i] = !Whole && i >= examples       ? Floats(0.f)
                : Whole || features == kLanes ? load(from + i * stride)
                                              : load_first(from + i * stride, features);
    squares[i % 2] = fma(square[i], square[i], squares[i % 2]);
  }
  transpose(square);
  SOFTLEAP_UNROLL_ALL
  for (int i = 0; i < kLanes; ++i) {
    if (Whole || i < features) square[i].store_unaligned(planes + places[i]);
  }
  return squares[0] + squares[1];
}

bool into_lanes(const Transfer& given, const float* tensor, float* planes) {
  const Transfer t = given;
  Floats squares(0.f);
  for (int lane = 0; lane < t.group; lane += kLanes) {
    const int examples = at_most_lanes(t.examples - lane);
    const float* from = examples ? tensor + lane * t.features : tensor;
    for (i64 f = t.begin; f < t.end; f += kLanes) {
      const int features = at_most_lanes(t.end - f);
      squares +=
          examples == kLanes && features == kLanes
              ? square_in<true>(from + f, t.features, kLanes, kLanes, t.places + f, planes + lane)
              : square_in<false>(from + f, t.features, examples, features, t.places + f,
                                 planes + lane);
    }
  }
  return is_finite(squares);
}

void store_first(Floats values, float* to, int count) {
  float all[kLanes];
  values.store_unaligned(all);
  std::memcpy(to, all, count * sizeof(float));
}

template <bool Whole>
SOFTLEAP_INLINE void square_out(const float* planes, const int* places, int examples, int features,
                                float* to, i64 stride) {
  Floats square[kLanes];
  SOFTLEAP_UNROLL_ALL
  for (int i = 0; i < kLanes; ++i) square[i] = load(planes + places[Whole || i < features ? i : 0]);
  transpose(square);
  SOFTLEAP_UNROLL_ALL
  for (int i = 0; i < kLanes; ++i) {
    if (Whole) {
      square[i].store_unaligned(to + i * stride);
    } else if (i < examples) {
      store_first(square[i], to + i * stride, features);
    }
  }
}

void out_of_lanes(const Transfer& given, const float* planes, float* tensor) {
  const Transfer t = given;
  for (int lane = 0; lane < t.examples; lane += kLanes) {
    const int examples = at_most_lanes(t.examples - lane);
    float* to = tensor + lane * t.features;
    for (i64 f = t.begin; f < t.end; f += kLanes) {
      const int features = at_most_lanes(t.end - f);
      if (examples == kLanes && features == kLanes) {
        square_out<true>(planes + lane, t.places + f, kLanes, kLanes, to + f, t.features);
      } else {
        square_out<false>(planes + lane, t.places + f, examples, features, to + f, t.features);
      }
    }
  }
}

}  // namespace
}  // namespace softleap::sparse

// Moves values between lanes.
#pragma once

#include "cpu/vector.hpp"
#include "sparse/steps.hpp"

#if defined(_MSC_VER)
#define SOFTLEAP_UNROLL_ALL
#else
#define SOFTLEAP_UNROLL_ALL _Pragma("GCC unroll 32")
#endif

namespace softleap::sparse {
namespace {

constexpr int kLanes = Floats::size;

SOFTLEAP_INLINE Floats load(const float* place) { return Floats::load_unaligned(place); }

SOFTLEAP_INLINE int at_most_lanes(i64 count) {
  return static_cast<int>(count < 0 ? 0 : count < kLanes ? count : kLanes);
}

template <unsigned First>
struct EveryOther {
  static constexpr unsigned get(unsigned lane, unsigned) { return 2 * lane + First; }
};

// Every other lane of `a`, and then of `b`.
template <unsigned First>
SOFTLEAP_INLINE Floats every_other(Floats a, Floats b) {
  return xsimd::shuffle(
      a, b, xsimd::make_batch_constant<std::uint32_t, EveryOther<First>, SOFTLEAP_ARCH>());
}

SOFTLEAP_INLINE Floats lane_numbers() {
  static constexpr float kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

SOFTLEAP_INLINE void transpose(Floats (&square)[kLanes]) {
  if constexpr (kLanes < 16) {
    xsimd::transpose(square, square + kLanes);
  } else {  // xsimd would go through memory
    SOFTLEAP_UNROLL_ALL
    for (int stage = 1; stage < kLanes; stage *= 2) {
      Floats next[kLanes];
      SOFTLEAP_UNROLL_ALL
      for (int i = 0; i < kLanes / 2; ++i) {
        next[i] = every_other<0>(square[2 * i], square[2 * i + 1]);
        next[i + kLanes / 2] = every_other<1>(square[2 * i], square[2 * i + 1]);
      }
      SOFTLEAP_UNROLL_ALL
      for (int i = 0; i < kLanes; ++i) square[i] = next[i];
    }
  }
}

}  // namespace
}  // namespace softleap::sparse

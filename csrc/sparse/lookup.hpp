// A product at one place of one example, such as a linear layer at batch 1.
#pragma once

#include "sparse/curves.hpp"

namespace softleap::sparse {
namespace {

// The floats among which one instruction can choose for each lane; 0 if there is none.
constexpr int kWindow = SOFTLEAP_VECTOR_BITS == 512 ? 32 : SOFTLEAP_VECTOR_BITS == 256 ? 8 : 0;

// Only the low bits of each choice count, which xsimd's swizzle does not promise.
SOFTLEAP_INLINE Floats choose(const float* window, [[maybe_unused]] Words choices) {
#if SOFTLEAP_VECTOR_BITS == 512
  return _mm512_permutex2var_ps(load(window), choices, load(window + kLanes));
#elif SOFTLEAP_VECTOR_BITS == 256
  return _mm256_permutevar8x32_ps(load(window), choices);
#else
  return load(window);  // never planned
#endif
}

// Takes the sums of up to kLanes rows to their outputs.
SOFTLEAP_INLINE void finish_rows(const Sweep& s, const Row* rows, int count, float* sums) {
  for (int i = 0; i < count && s.residual; ++i) {
    sums[i] += s.residual[rows[i].channel * s.residual_plane];
  }
  if (s.activation.curve == Curve::kClamp) {
    min(max(load(sums), Floats(s.activation.low)), Floats(s.activation.high)).store_unaligned(sums);
  } else {
    apply_curve(s.activation, sums, 1, nullptr);
  }
  for (int i = 0; i < count; ++i) s.out[rows[i].channel * s.out_plane] = sums[i];
}

// Each lane is a row. In a round, every row whose next input is in a shared window takes it.
void sweep_bundles(const Sweep& s, const Bundles& bundles) {
  for (int first = 0, b = 0; first < s.count; first += kLanes, ++b) {
    Floats sums[kRounds] = {load(bundles.bias + first), Floats(0.f), Floats(0.f), Floats(0.f)};
    for (i64 turn = bundles.turns[b]; turn < bundles.turns[b + 1]; ++turn) {
      const Words choices = Words::load_unaligned(bundles.choices + turn * kLanes);
      SOFTLEAP_UNROLL_ALL
      for (int r = 0; r < kRounds; ++r) {
        const i64 round = turn * kRounds + r;
        const Floats inputs = choose(s.in + bundles.windows[round], choices >> 8 * r);
        sums[r] = fma(load(bundles.weights + round * kLanes), inputs, sums[r]);
      }
    }
    float totals[kLanes];
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).store_unaligned(totals);
    finish_rows(s, s.rows + first, at_most_lanes(s.count - first), totals);
  }
}

// For weights too scattered to share windows.
void sweep_scalars(const Sweep& s) {
  const float* const in = s.in;
  for (int first = 0; first < s.count; first += kLanes) {
    const int count = at_most_lanes(s.count - first);
    float totals[kLanes] = {};
    for (int i = 0; i < count; ++i) {
      const Row& row = s.rows[first + i];
      const Term *term = s.terms + row.begin, *end = s.terms + row.end;
      float a = row.bias, b = 0, c = 0, d = 0;
      for (; end - term >= 4; term += 4) {
        a += term[0].weight * in[term[0].offset];
        b += term[1].weight * in[term[1].offset];
        c += term[2].weight * in[term[2].offset];
        d += term[3].weight * in[term[3].offset];
      }
      for (; term != end; ++term) a += term->weight * in[term->offset];
      totals[i] = (a + b) + (c + d);
    }
    finish_rows(s, s.rows + first, count, totals);
  }
}

}  // namespace
}  // namespace softleap::sparse

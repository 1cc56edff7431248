// The product of sparse weights and dense activations, which every layer with weights comes to.
#pragma once

#include "sparse/curves.hpp"

namespace softleap::sparse {
namespace {

#define SOFTLEAP_EACH_PLACE                                    \
  SOFTLEAP_UNROLL_ALL for (int line = 0; line < Lines; ++line) \
      SOFTLEAP_UNROLL_ALL for (int v = 0; v < Vectors; ++v)

template <int Lines, int Vectors>
SOFTLEAP_INLINE void add_term(Floats (&sums)[Lines][Vectors], const Term& term, const float* in,
                              i64 pitch) {
  const Floats weight(term.weight);
  const float* lines[2] = {in + term.offset, in + term.offset + (Lines - 1) * pitch};
  SOFTLEAP_EACH_PLACE sums[line][v] = fma(weight, load(lines[line] + v * kLanes), sums[line][v]);
}

// In order, so that a sum's bits depend neither on the panels nor on the width of the sweep. Only a
// lone sum, which would always wait for its last addition, is split.
template <int Lines, int Vectors>
SOFTLEAP_INLINE void add_terms(Floats (&sums)[Lines][Vectors], const Term* term, const Term* end,
                               const float* in, i64 pitch) {
  if constexpr (Lines * Vectors == 1) {
    Floats b[1][1] = {{Floats(0.f)}}, c[1][1] = {{Floats(0.f)}}, d[1][1] = {{Floats(0.f)}};
    for (; end - term >= 4; term += 4) {
      add_term(sums, term[0], in, pitch);
      add_term(b, term[1], in, pitch);
      add_term(c, term[2], in, pitch);
      add_term(d, term[3], in, pitch);
    }
    sums[0][0] = (sums[0][0] + b[0][0]) + (c[0][0] + d[0][0]);
  }
  for (; term != end; ++term) add_term(sums, *term, in, pitch);
}

// A large image has more channels than the processor's own prefetcher can follow.
template <int Vectors>
SOFTLEAP_INLINE void fetch_ahead(const Sweep& s, int channel) {
  const auto out = reinterpret_cast<std::uintptr_t>(s.out + channel * s.out_plane);
  const auto in = reinterpret_cast<std::uintptr_t>(s.next_in);
  constexpr int kBytes = Vectors * sizeof(Floats);
  for (int at = 0; at < kBytes; at += 64) prefetch(out + kBytes + at);
  for (int at = 0; at < kBytes && channel < s.in_channels; at += 64) {
    prefetch(in + channel * s.in_plane * sizeof(float) + kBytes + at);
  }
}

template <int Lines, int Vectors>
void sweep(const Sweep& given) {
  const Sweep s = given;  // a copy, which no store can be thought to change
  const bool clamps = s.activation.curve == Curve::kClamp;
  float* partial = s.partial;
  for (const Row* row = s.rows; row != s.rows + s.count; ++row) {
    if (Lines == 1 && s.next_in) fetch_ahead<Vectors>(s, row->channel);
    Floats sums[Lines][Vectors];
    if (s.first) {
      SOFTLEAP_EACH_PLACE sums[line][v] = Floats(row->bias);
    } else {
      SOFTLEAP_EACH_PLACE sums[line][v] = load(partial + (line * Vectors + v) * kLanes);
    }
    add_terms(sums, s.terms + row->begin, s.terms + row->end, s.in, s.in_pitch);
    float* const kept = partial;
    partial += s.first && s.last ? 0 : Lines * Vectors * kLanes;
    if (!s.last) {
      SOFTLEAP_EACH_PLACE sums[line][v].store_unaligned(kept + (line * Vectors + v) * kLanes);
      continue;
    }

    float* const out = s.out + row->channel * s.out_plane;
    const Floats low(clamps ? given.activation.low : -INFINITY);
    const Floats high(clamps ? given.activation.high : INFINITY);
    if constexpr (Lines == 2 && Vectors % 2 == 0) {
      if (s.pool) {
        SOFTLEAP_UNROLL_ALL
        for (int v = 0; v < Vectors; v += 2) {
          const Floats most = max(max(sums[0][v], sums[0][v + 1]), max(sums[1][v], sums[1][v + 1]));
          min(max(most, low), high).store_unaligned(out + v / 2 * kLanes);
        }
        continue;
      }
    }
    if (s.residual) {
      const float* residual = s.residual + row->channel * s.residual_plane;
      SOFTLEAP_EACH_PLACE sums[line][v] += load(residual + line * s.residual_pitch + v * kLanes);
    }
    SOFTLEAP_EACH_PLACE {
      Floats result = min(max(sums[line][v], low), high);
      if (Lines == 1 && s.mask) result &= load(s.mask + v * kLanes);
      result.store_unaligned(out + line * s.out_pitch + v * kLanes);
    }
    for (int line = 0; line < Lines && !clamps; ++line) {
      apply_curve(given.activation, out + line * s.out_pitch, Vectors, s.mask);
    }
  }
}

#undef SOFTLEAP_EACH_PLACE

}  // namespace
}  // namespace softleap::sparse

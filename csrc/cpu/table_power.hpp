// A float32 power with a third fewer instructions, where one of them can look up a small table.
// With x = 2^k * m, it is 2^(k * exponent) from tables, times a polynomial for m^exponent.
// Relative error 1e-6, at any magnitude.
#pragma once

#include "cpu/vector.hpp"
#include "rules/power.hpp"

#if SOFTLEAP_VECTOR_BITS >= 256

namespace softleap {
namespace {

struct PowerFit {
  static constexpr int kTerms = 7;
  static constexpr int kIndexBits = Floats::size == 16 ? 4 : 3;
  static constexpr int kTables = (8 + kIndexBits - 1) / kIndexBits;

  double exponent = -1;
  float coefficient[kTerms] = {};  // lowest power first
  float table[kTables][Floats::size] = {};

  void fit(double wanted) {
    exponent = wanted;
    fit_polynomial();
    // Each table takes a share of k's bias of 127, so that no entry leaves float32's range.
    for (int t = 0; t < kTables; ++t) {
      const int bias = t == 0 ? 31 : t == kTables - 1 ? 96 : 0;
      for (int i = 0; i < static_cast<int>(Floats::size); ++i) {
        const int k = (i << (t * kIndexBits) & 0xFF) - bias;
        table[t][i] = static_cast<float>(::exp2(exponent * k));
      }
    }
  }

  // Interpolates at the Chebyshev nodes of [1, 2]: Newton's form, then multiplied out.
  void fit_polynomial() {
    double node[kTerms], c[kTerms];
    for (int i = 0; i < kTerms; ++i) {
      node[i] = 1.5 + 0.5 * ::cos(3.141592653589793 * (i + 0.5) / kTerms);
      c[i] = ::pow(node[i], exponent);
    }
    for (int j = 1; j < kTerms; ++j) {
      for (int i = kTerms - 1; i >= j; --i) c[i] = (c[i] - c[i - 1]) / (node[i] - node[i - j]);
    }
    for (int j = kTerms - 2; j >= 0; --j) {
      for (int i = j; i < kTerms - 1; ++i) c[i] -= node[j] * c[i + 1];
    }
    for (int i = 0; i < kTerms; ++i) coefficient[i] = static_cast<float>(c[i]);
  }
};

template <>
struct Power<Floats> {
  static constexpr int kStages = 1;
  Floats coefficient[PowerFit::kTerms], table[PowerFit::kTables];

  SOFTLEAP_INLINE explicit Power(double exponent) {
    // Rows mostly share their exponent. The fit depends on nothing else, so this is only a memo.
    static thread_local PowerFit last;
    if (last.exponent != exponent) last.fit(exponent);
    for (int i = 0; i < PowerFit::kTerms; ++i) coefficient[i] = Floats(last.coefficient[i]);
    for (int t = 0; t < PowerFit::kTables; ++t) table[t] = Floats::load_unaligned(last.table[t]);
  }

  template <int>
  SOFTLEAP_INLINE Floats apply(Floats x) const {
    const Words bits = to_bits(x);
    const Floats m = from_bits((bits & Words(0x007FFFFF)) | Words(0x3F800000));
    Floats sum = coefficient[PowerFit::kTerms - 1];
    for (int i = PowerFit::kTerms - 2; i >= 0; --i) sum = fma(sum, m, coefficient[i]);
    Floats scale = look_up(table[0], bits >> 23);
    for (int t = 1; t < PowerFit::kTables; ++t) {
      scale *= look_up(table[t], bits >> (23 + t * PowerFit::kIndexBits));
    }
    return sum * scale;
  }

  // Only the index's low bits count, which xsimd's swizzle does not promise.
  SOFTLEAP_INLINE static Floats look_up(Floats entries, Words index) {
#if SOFTLEAP_VECTOR_BITS == 512
    return _mm512_permutexvar_ps(index, entries);
#else
    return _mm256_permutevar8x32_ps(entries, index);
#endif
  }
};

}  // namespace
}  // namespace softleap

#endif

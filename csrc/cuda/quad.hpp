// Four consecutive elements of a segment in one thread's registers, and a rule's view of them.
#pragma once

#include "cuda/storage.hpp"
#include "rules/noise.hpp"

namespace softleap {
namespace {

template <Noise Kind>
SOFTLEAP_INLINE void draw_noise(u64 key, u64 step, i64 first, float (&noise)[kQuad]) {
  Philox<u64> state;
  const u64 quad = static_cast<u64>(first) / kQuad;
  state.start(Kind == Noise::kCoarse ? quad / 4 : quad, step);
#pragma unroll
  for (int round = 0; round < kPhiloxRounds; ++round) {
    state.round(round_key(key, 0, round), round_key(key, 1, round));
  }
#pragma unroll
  for (int i = 0; i < kQuad; i += 2) {
    const int even = static_cast<int>(state.word[i]), odd = static_cast<int>(state.word[i + 1]);
    if constexpr (Kind == Noise::kCoarse) {
      // Indexing the words by a variable would move them out of registers.
      if (quad % 4 / 2 != static_cast<u64>(i / 2)) continue;
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        noise[j] = to_coarse(static_cast<signed char>((quad % 2 ? odd : even) >> 8 * j));
      }
    } else if constexpr (Kind == Noise::kNormal) {
      normal_pair(normal_radius<float>(even), odd, noise[i], noise[i + 1]);
    } else {
      noise[i] = to_uniform<float>(even);
      noise[i + 1] = to_uniform<float>(odd);
    }
  }
}

// Formats has one entry per operand. An optional operand that it names may still be absent from
// some segments, so that a table with and without, say, latents takes one launch.
template <class R, class T, Format... Formats>
class Quad {
 public:
  SOFTLEAP_INLINE Quad(const Entry<R>& entry, i64 first, double (&sums)[kMaxSums])
      : entry_(entry),
        first_(first),
        count_(entry.size - first < kQuad ? static_cast<int>(entry.size - first) : kQuad),
        sums_(sums) {}

  SOFTLEAP_INLINE static bool is_aligned(const Entry<R>& entry) {
    int k = 0;
    return (Storage<Formats>::is_aligned(entry.data[k++]) && ...);
  }

  SOFTLEAP_INLINE void run(bool aligned) {
    // One branch around all the loads, so that they are in flight together.
    const bool wide = aligned && count_ == kQuad;
    wide ? load<true>() : load<false>();
    if constexpr (R::kNoise != Noise::kNone) {
      if (entry_.rule.needs_noise()) {
        draw_noise<R::kNoise>(entry_.noise_key, entry_.step, first_, noise_);
      }
    }
#pragma unroll
    for (int lane = 0; lane < kQuad; ++lane) {
      lane_ = lane;
      apply();
    }
    wide ? store<true>() : store<false>();
  }

  // What a rule sees: the element at lane_.

  SOFTLEAP_INLINE bool has(int k) const {
    return !(R::kOptional >> k & 1) || ((present() >> k & 1) && entry_.data[k] != nullptr);
  }

  SOFTLEAP_INLINE T get(int k) const { return values_[k][lane_]; }

  SOFTLEAP_INLINE void set(int k, T value) {
    values_[k][lane_] = value;
    written_[k] = true;
  }

  SOFTLEAP_INLINE T carried(int k) const { return carry_[k]; }
  SOFTLEAP_INLINE void carry(int k, T value) { carry_[k] = value; }
  SOFTLEAP_INLINE T noise() const { return noise_[lane_]; }

  SOFTLEAP_INLINE void put_term(int k, T value) {
    if (lane_ < count_) sums_[k] += value;
  }

 private:
  SOFTLEAP_INLINE static constexpr unsigned present() {
    unsigned mask = 0, k = 0;
    ((mask |= static_cast<unsigned>(Formats != Format::kAbsent) << k++), ...);
    return mask;
  }

  template <int Stage = 0>
  SOFTLEAP_INLINE void apply() {
    entry_.rule.template apply<Stage>(*this);
    if constexpr (Stage + 1 < R::kStages) apply<Stage + 1>();
  }

  template <bool Wide>
  SOFTLEAP_INLINE void load() {
    int k = 0;
    (load_operand<Wide, Formats>(k++), ...);
  }

  template <bool Wide, Format F>
  SOFTLEAP_INLINE void load_operand(int k) {
    if (has(k)) Storage<F>::template load<Wide>(entry_.data[k], first_, count_, values_[k]);
  }

  template <bool Wide>
  SOFTLEAP_INLINE void store() const {
    int k = 0;
    (store_operand<Wide, Formats>(k++), ...);
  }

  template <bool Wide, Format F>
  SOFTLEAP_INLINE void store_operand(int k) const {
    if (!written_[k] || !has(k)) return;
    Storage<F>::template store<Wide>(entry_.data[k], first_, count_, values_[k],
                                     Dither(entry_.rounding_key, k));
  }

  const Entry<R>& entry_;
  const i64 first_;
  const int count_;
  double (&sums_)[kMaxSums];
  int lane_ = 0;
  T values_[R::kOperands][kQuad] = {};
  bool written_[R::kOperands] = {};
  T carry_[kMaxCarries] = {};
  float noise_[kQuad] = {};
};

}  // namespace
}  // namespace softleap

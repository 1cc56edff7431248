// Fills a block with noise, one stage at a time so that independent work overlaps.
#pragma once

#include "cpu/vector.hpp"
#include "rules/noise.hpp"

namespace softleap {
namespace {

class NoiseBlock {
 public:
  NoiseBlock(u64 key, u64 step) : step_(step) {
    for (int round = 0; round < kPhiloxRounds; ++round) {
      for (int half = 0; half < 2; ++half) keys_[round][half] = round_key(key, half, round);
    }
  }

  // Writes at least `count` values and at most kBlock. `first` is a multiple of 16.
  template <Noise Kind>
  SOFTLEAP_INLINE void fill(i64 first, int count, float* out) const {
    if constexpr (Kind == Noise::kCoarse) return fill_coarse(first, count, out);
    // Words 0 and 2 of each counter, and words 1 and 3: a pair of elements to a lane.
    Words even[kPairVectors], odd[kPairVectors];
    const int vectors = (count + 2 * kLanes - 1) / (2 * kLanes);
    for (int i = 0; i < vectors; i += kInterleaved) {
      draw_words(static_cast<u64>(first) / 4 + i * WideWords::size, even + i, odd + i);
    }
    Floats radius[kPairVectors];
    if constexpr (Kind == Noise::kNormal) {
      for (int i = 0; i < vectors; ++i) radius[i] = normal_radius<Floats>(even[i]);
    }
    for (int i = 0; i < vectors; ++i) {
      Floats a, b;
      if constexpr (Kind == Noise::kNormal) {
        normal_pair(radius[i], odd[i], a, b);
      } else {
        a = to_uniform<Floats>(even[i]);
        b = to_uniform<Floats>(odd[i]);
      }
      xsimd::zip_lo(a, b).store_aligned(out + 2 * i * kLanes);
      xsimd::zip_hi(a, b).store_aligned(out + (2 * i + 1) * kLanes);
    }
  }

 private:
  static constexpr int kLanes = Floats::size;
  static constexpr int kPairVectors = kBlock / (2 * kLanes);
  static constexpr int kInterleaved = 4;

  SOFTLEAP_INLINE void fill_coarse(i64 first, int count, float* out) const {
    constexpr int kBytes = 2 * kInterleaved * sizeof(Words);
    static_assert(kBlock % kBytes == 0);
    alignas(64) signed char bytes[kBlock];
    for (int done = 0; done < count; done += kBytes) {
      Words even[kInterleaved], odd[kInterleaved];
      draw_words(static_cast<u64>(first + done) / 16, even, odd);
      for (int j = 0; j < kInterleaved; ++j) {
        const Words words[] = {xsimd::zip_lo(even[j], odd[j]), xsimd::zip_hi(even[j], odd[j])};
        std::memcpy(bytes + done + j * sizeof words, words, sizeof words);
      }
    }
    for (int i = 0; i < count; ++i) out[i] = to_coarse(bytes[i]);
  }

  SOFTLEAP_INLINE static Words join(WideWords low, WideWords high) {
    return xsimd::bitwise_cast<std::int32_t>((low & WideWords(0xFFFFFFFFu)) | (high << 32));
  }

  SOFTLEAP_INLINE void draw_words(u64 quad, Words* even, Words* odd) const {
    alignas(64) static constexpr std::uint64_t kLaneIndex[] = {0, 1, 2, 3, 4, 5, 6, 7};
    Philox<WideWords> state[kInterleaved];
    for (int j = 0; j < kInterleaved; ++j) {
      state[j].start(WideWords::load_aligned(kLaneIndex) + (quad + j * WideWords::size), step_);
    }
    for (int round = 0; round < kPhiloxRounds; ++round) {
      for (auto& one : state) one.round(keys_[round][0], keys_[round][1]);
    }
    for (int j = 0; j < kInterleaved; ++j) {
      even[j] = join(state[j].word[0], state[j].word[2]);
      odd[j] = join(state[j].word[1], state[j].word[3]);
    }
  }

  WideWords keys_[kPhiloxRounds][2];
  u64 step_;
};

}  // namespace
}  // namespace softleap

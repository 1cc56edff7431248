// Moves a block between an operand's own format and the type that the arithmetic uses.
#pragma once

#include <type_traits>

#include "cpu/vector.hpp"
#include "rules/precision.hpp"

namespace softleap {
namespace {

template <class From, class To>
SOFTLEAP_INLINE void convert(const From* __restrict values, int count, To* __restrict out) {
  for (int i = 0; i < count; ++i) out[i] = static_cast<To>(values[i]);
}

// The dither of each element of a block, less that of the first.
struct DitherSteps {
  alignas(64) std::uint32_t at[kBlock] = {};
  constexpr DitherSteps() {
    for (u32 i = 0; i < kBlock; ++i) at[i] = i * Dither::kStride;
  }
};
constexpr DitherSteps kDitherSteps;

template <class Narrow>
SOFTLEAP_INLINE Floats load_narrow(const u16* block, i64 index) {
#if SOFTLEAP_VECTOR_BITS >= 256
  if constexpr (std::is_same_v<Narrow, Float16>) return load_float16(block + index);
#endif
  return Narrow::template widen<Floats>(load_high_halves(block + index));
}

template <class Narrow>
SOFTLEAP_INLINE void store_narrow(Floats value, u32 first_dither, u16* block, i64 index) {
  const auto dither = Batch<std::uint32_t>::load_aligned(kDitherSteps.at + index) + first_dither;
  store_high_halves(Narrow::round(value, xsimd::bitwise_cast<std::int32_t>(dither >> 16)),
                    block + index);
}

template <class Narrow>
SOFTLEAP_INLINE void widen(const u16* stored, int count, float* out) {
  u16 padded[kBlock];
  if (count % Floats::size != 0) {
    std::memset(padded + count / Floats::size * Floats::size, 0, Floats::size * sizeof(u16));
    stored = static_cast<const u16*>(std::memcpy(padded, stored, count * sizeof(u16)));
  }
  for (int i = 0; i < count; i += Floats::size)
    load_narrow<Narrow>(stored, i).store_aligned(out + i);
}

template <class Narrow>
SOFTLEAP_INLINE void narrow(const float* values, int count, u32 first_dither, u16* stored) {
  u16 padded[kBlock];
  u16* out = count % Floats::size != 0 ? padded : stored;
  for (int i = 0; i < count; i += Floats::size) {
    store_narrow<Narrow>(Floats::load_aligned(values + i), first_dither, out, i);
  }
  if (out == padded) std::memcpy(stored, padded, count * sizeof(u16));
}

template <class Narrow>
SOFTLEAP_INLINE void widen(const u16* stored, int count, double* out) {
  alignas(64) float values[kBlock];
  widen<Narrow>(stored, count, values);
  convert(values, count, out);
}

template <class Narrow>
SOFTLEAP_INLINE void narrow(const double* wide, int count, u32 first_dither, u16* stored) {
  alignas(64) float values[kBlock] = {};
  convert(wide, count, values);
  narrow<Narrow>(values, count, first_dither, stored);
}

template <class T>
void load_block(const Segment& segment, int operand, i64 first, int count, T* out) {
  const void* data = segment.data[operand];
  switch (segment.format[operand]) {
    case Format::kFloat32:
      return convert(static_cast<const float*>(data) + first, count, out);
    case Format::kFloat64:
      return convert(static_cast<const double*>(data) + first, count, out);
    case Format::kBFloat16:
      return widen<BFloat16>(static_cast<const u16*>(data) + first, count, out);
    case Format::kFloat16:
      return widen<Float16>(static_cast<const u16*>(data) + first, count, out);
    case Format::kAbsent:
      return;
  }
}

template <class T>
void store_block(const Segment& segment, int operand, i64 first, int count, const T* values) {
  void* data = segment.data[operand];
  const u32 dither = Dither(segment.rounding_key, operand).at(first);
  switch (segment.format[operand]) {
    case Format::kFloat32:
      return convert(values, count, static_cast<float*>(data) + first);
    case Format::kFloat64:
      return convert(values, count, static_cast<double*>(data) + first);
    case Format::kBFloat16:
      return narrow<BFloat16>(values, count, dither, static_cast<u16*>(data) + first);
    case Format::kFloat16:
      return narrow<Float16>(values, count, dither, static_cast<u16*>(data) + first);
    case Format::kAbsent:
      return;
  }
}

}  // namespace
}  // namespace softleap

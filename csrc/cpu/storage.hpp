// Moves a block between an operand's own format and the type that the arithmetic uses.
#pragma once

#include "cpu/vector.hpp"
#include "rules/precision.hpp"

namespace softleap {
namespace {

template <class Narrow, class T>
SOFTLEAP_INLINE void widen(const u16* __restrict stored, int count, T* __restrict out) {
  for (int i = 0; i < count; ++i) out[i] = Narrow::widen(stored[i]);
}

template <class Narrow, class T>
SOFTLEAP_INLINE void narrow(const T* __restrict values, int count, Dither dither, i64 first,
                            u16* __restrict out) {
  for (int i = 0; i < count; ++i) {
    const u32 element = static_cast<u32>(first) + static_cast<u32>(i);
    out[i] = Narrow::round(static_cast<float>(values[i]), dither.at(element));
  }
}

template <class From, class To>
SOFTLEAP_INLINE void convert(const From* __restrict values, int count, To* __restrict out) {
  for (int i = 0; i < count; ++i) out[i] = static_cast<To>(values[i]);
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
  const Dither dither(segment.rounding_key, operand);
  switch (segment.format[operand]) {
    case Format::kFloat32:
      return convert(values, count, static_cast<float*>(data) + first);
    case Format::kFloat64:
      return convert(values, count, static_cast<double*>(data) + first);
    case Format::kBFloat16:
      return narrow<BFloat16>(values, count, dither, first, static_cast<u16*>(data) + first);
    case Format::kFloat16:
      return narrow<Float16>(values, count, dither, first, static_cast<u16*>(data) + first);
    case Format::kAbsent:
      return;
  }
}

}  // namespace
}  // namespace softleap

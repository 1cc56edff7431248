// Moves a quad between an operand's own format and the type that the arithmetic uses.
#pragma once

#include "cuda/arguments.hpp"
#include "cuda/scalar.hpp"
#include "rules/precision.hpp"

namespace softleap {
namespace {

template <class Float>
struct PlainCoding {
  using Stored = Float;
  using Word = uint4;

  SOFTLEAP_INLINE static Float decode(Stored stored) { return stored; }

  template <class T>
  SOFTLEAP_INLINE static Stored encode(T value, u32) {
    return static_cast<Stored>(value);
  }
};

template <class Narrow>
struct NarrowCoding {
  using Stored = u16;
  using Word = uint2;

  SOFTLEAP_INLINE static float decode(Stored stored) {
    return Narrow::template widen<float>(static_cast<int>(static_cast<u32>(stored) << 16));
  }

  template <class T>
  SOFTLEAP_INLINE static Stored encode(T value, u32 dither) {
    const int rounded = Narrow::round(static_cast<float>(value), static_cast<int>(dither >> 16));
    return static_cast<Stored>(static_cast<u32>(rounded) >> 16);
  }
};

template <Format>
struct Coding : PlainCoding<float> {};
template <>
struct Coding<Format::kFloat64> : PlainCoding<double> {};
template <>
struct Coding<Format::kBFloat16> : NarrowCoding<BFloat16> {};
template <>
struct Coding<Format::kFloat16> : NarrowCoding<Float16> {};

// `Wide` accesses need a whole quad at an aligned address. The others take `count` elements.
template <Format F>
struct Storage {
  using Stored = typename Coding<F>::Stored;
  using Word = typename Coding<F>::Word;  // the widest access that a quad fills

  struct alignas(Word) Packed {
    Stored at[kQuad];
  };

  SOFTLEAP_INLINE static bool is_aligned(const void* data) {
    return reinterpret_cast<u64>(data) % sizeof(Word) == 0;
  }

  template <bool Wide, class T>
  SOFTLEAP_INLINE static void load(void* data, i64 first, int count, T (&values)[kQuad]) {
    const Stored* source = global(data) + first;
    Packed packed = {};
    if constexpr (Wide) packed = *reinterpret_cast<const Packed*>(source);
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      if (!Wide && i < count) packed.at[i] = source[i];
      values[i] = static_cast<T>(Coding<F>::decode(packed.at[i]));
    }
  }

  template <bool Wide, class T>
  SOFTLEAP_INLINE static void store(void* data, i64 first, int count, const T (&values)[kQuad],
                                    Dither dither) {
    Stored* target = global(data) + first;
    Packed packed;
#pragma unroll
    for (int i = 0; i < kQuad; ++i) {
      packed.at[i] = Coding<F>::encode(values[i], dither.at(first + i));
      if (!Wide && i < count) target[i] = packed.at[i];
    }
    if constexpr (Wide) {
      // Plain assignments are merged with those of the other branch, and come out narrow.
      constexpr int kWords = sizeof(Packed) / sizeof(Word);
      Word words[kWords];
      memcpy(words, &packed, sizeof packed);
#pragma unroll
      for (int i = 0; i < kWords; ++i) __stwb(reinterpret_cast<Word*>(target) + i, words[i]);
    }
  }

 private:
  // The compiler cannot tell the address space of a pointer that it reads from a table.
  SOFTLEAP_INLINE static Stored* global(void* data) {
    __builtin_assume(__isGlobal(data));
    return static_cast<Stored*>(data);
  }
};

}  // namespace
}  // namespace softleap

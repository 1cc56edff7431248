// One block of a segment, and the view of it that a rule has.
#pragma once

#include "cpu/kernel.hpp"
#include "cpu/storage.hpp"

namespace softleap {
namespace {

template <class T>
struct Scratch {
  alignas(64) T operand[kMaxOperands][kBlock];
  alignas(64) T term[kMaxSums][kBlock];
  alignas(64) T carry[kMaxCarries][kBlock];
  alignas(64) T noise[kBlock];
};

// The operands in the mask Narrow are bfloat16, and are converted in registers. Other formats
// unlike T, and ragged ends, go through scratch, so that one loop serves every element.
template <class R, class T, unsigned Narrow>
class Block {
 public:
  using V = Batch<T>;

  SOFTLEAP_INLINE Block(const Segment& segment, i64 first, int count, Scratch<T>& scratch)
      : segment_(segment), first_(first), count_(count), scratch_(scratch) {
    constexpr Format kOwn = sizeof(T) == 4 ? Format::kFloat32 : Format::kFloat64;
    SOFTLEAP_UNROLL
    for (int k = 0; k < R::kOperands; ++k) {
      const Format format = segment.format[k];
      const auto start = reinterpret_cast<std::uintptr_t>(segment.data[k]);
      ahead_[k] = start + (first + kPrefetchDistance) * bytes_of(format);
      if (is_narrow(k)) dither_[k] = Dither(segment.rounding_key, k).at(first);
      if (format == Format::kAbsent) {
        data_[k] = nullptr;
      } else if (is_narrow(k) || (format == kOwn && count == padded_count())) {
        data_[k] = reinterpret_cast<void*>(start + first * bytes_of(format));
      } else {
        data_[k] = scratch.operand[k];
        for (int i = 1; i <= kLine<T>; ++i) scratch.operand[k][padded_count() - i] = 1;
        load_block(segment, k, first, count, scratch.operand[k]);
      }
    }
  }

  SOFTLEAP_INLINE int padded_count() const { return (count_ + kLine<T> - 1) & -kLine<T>; }

  // Each stage runs kLag elements behind the one before. Chains of dependent instructions are
  // then short, and memory traffic is even.
  SOFTLEAP_INLINE void apply(const R& rule) {
    constexpr i64 kLead = (R::kStages - 1) * kLag;
    const i64 count = padded_count();
    i64 line = 0;
    for (; line < kLead; line += kLine<T>) apply_stages<true>(rule, line, count);
    for (; line < count; line += kLine<T>) apply_stages<false>(rule, line, count);
    for (; kLead > 0 && line < count + kLead; line += kLine<T>)
      apply_stages<true>(rule, line, count);
  }

  template <bool AtEdge, int Stage = 0>
  SOFTLEAP_INLINE void apply_stages(const R& rule, i64 line, i64 count) {
    constexpr bool kLast = Stage == R::kStages - 1;
    if constexpr (!kLast) apply_stages<AtEdge, Stage + 1>(rule, line - kLag, count);
    if (AtEdge && (line < 0 || line >= count)) return;
    // Arithmetic fills the processor's window, so it would not reach the next loads in time.
    for (int k = 0; kLast && k < R::kOperands; ++k) {
      if (has(k)) prefetch(ahead_[k] + line * (is_narrow(k) ? 2 : sizeof(T)));
    }
    SOFTLEAP_UNROLL
    for (int lane = 0; lane < kLine<T>; lane += V::size) {
      index_ = line + lane;
      rule.template apply<Stage>(*this);
    }
  }

  SOFTLEAP_INLINE void write_back() const {
    SOFTLEAP_UNROLL
    for (int k = 0; k < R::kOperands; ++k) {
      if ((R::kWritten >> k & 1) && data_[k] == scratch_.operand[k]) {
        store_block(segment_, k, first_, count_, scratch_.operand[k]);
      }
    }
  }

  // What a rule sees: the vector at index_.

  SOFTLEAP_INLINE bool has(int k) const { return !(R::kOptional >> k & 1) || data_[k] != nullptr; }

  SOFTLEAP_INLINE V get(int k) const {
    if constexpr (Narrow != 0) {
      if (is_narrow(k)) return load_narrow<BFloat16>(static_cast<u16*>(data_[k]), index_);
    }
    return V::load_unaligned(static_cast<T*>(data_[k]) + index_);
  }

  SOFTLEAP_INLINE void set(int k, V value) {
    if constexpr (Narrow != 0) {
      if (is_narrow(k)) {
        return store_narrow<BFloat16>(value, dither_[k], static_cast<u16*>(data_[k]), index_);
      }
    }
    value.store_unaligned(static_cast<T*>(data_[k]) + index_);
  }

  SOFTLEAP_INLINE V carried(int k) const { return V::load_aligned(scratch_.carry[k] + index_); }
  SOFTLEAP_INLINE void carry(int k, V value) { value.store_aligned(scratch_.carry[k] + index_); }
  SOFTLEAP_INLINE V noise() const { return V::load_aligned(scratch_.noise + index_); }
  SOFTLEAP_INLINE void put_term(int k, V value) { value.store_aligned(scratch_.term[k] + index_); }

 private:
  static constexpr int kPrefetchDistance = kBlock;
  static constexpr int kLag = 3 * kLine<T>;
  SOFTLEAP_INLINE static constexpr bool is_narrow(int k) { return Narrow >> k & 1; }

  const Segment& segment_;
  const i64 first_;
  const int count_;
  Scratch<T>& scratch_;
  void* data_[R::kOperands];
  std::uintptr_t ahead_[R::kOperands];
  u32 dither_[R::kOperands];
  i64 index_;
};

}  // namespace
}  // namespace softleap

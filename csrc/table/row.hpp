// The one place that decides whether tensors can be a kernel's row. kernels/rows.py says why not.
#pragma once

#include <algorithm>

#include "table/tensor.hpp"

namespace softleap {

struct Span {
  std::uintptr_t begin, end;
  i64 row;
  bool written;
};

// The number of elements from dimension `from` on, or -1 if they have gaps or repeats.
inline i64 dense_size(const TensorView& view, int from) {
  i64 size = 1;
  int unplaced = 0;
  for (int d = from; d < view.ndim; ++d) {
    if (view.shape[d] == 0) return 0;
    unplaced += view.shape[d] > 1;
  }
  for (; unplaced > 0; --unplaced) {
    int d = view.ndim - 1;
    while (d >= from && (view.shape[d] == 1 || view.strides[d] != size)) --d;
    if (d < from) return -1;
    size *= view.shape[d];
  }
  return size;
}

inline bool laid_out_alike(const TensorView& a, const TensorView& b, int from, bool empty) {
  if (a.ndim != b.ndim) return false;
  for (int d = 0; d < a.ndim; ++d) {
    if (a.shape[d] != b.shape[d]) return false;
    if (d >= from && !empty && a.shape[d] > 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

// Records operand k's format, and the first operand's size. False if it does not fit the first.
inline bool add_operand(const TensorView* views, int k, int from, Segment& segment) {
  if (k == 0) segment.size = dense_size(views[0], from);
  segment.format[k] = views[k].format();
  segment.is_double |= segment.format[k] == Format::kFloat64;
  return k == 0 ? segment.size >= 0 : laid_out_alike(views[0], views[k], from, segment.size == 0);
}

// Whether anything written shares a byte with anything else.
inline bool overlap(Span* first, Span* last) {
  std::sort(first, last, [](const Span& a, const Span& b) { return a.begin < b.begin; });
  std::uintptr_t any_end = 0, written_end = 0;
  for (const Span* span = first; span != last; ++span) {
    if (span->begin < (span->written ? any_end : written_end)) return true;
    any_end = std::max(any_end, span->end);
    if (span->written) written_end = std::max(written_end, span->end);
  }
  return false;
}

}  // namespace softleap

// What a launch is given, as the host packs it and the GPU reads it. The table travels by value,
// as the kernel's one argument: nothing is allocated or copied for it, or has to outlive the call.
#pragma once

#include "rules/segment.hpp"

namespace softleap {

constexpr int kThreads = 256;  // in a block
constexpr int kQuad = 4;       // elements that a thread takes at once: one Philox counter's worth
constexpr int kTile = 4 * kThreads * kQuad;  // elements that a block takes

struct Header {
  double* sums;      // per segment of the whole table
  double* partials;  // per tile of this launch
  i64 entries;
};

// A segment, with the coefficients that the host has derived from its settings.
template <class R>
struct Entry {
  void* data[R::kOperands];  // null where absent
  i64 size;
  u64 step, noise_key, rounding_key;
  int first_tile;  // the block that takes its first element
  int place;       // in the whole table
  R rule;
};

template <class R, int Capacity>
struct Arguments {
  Header header;
  Entry<R> entry[Capacity];
};

}  // namespace softleap

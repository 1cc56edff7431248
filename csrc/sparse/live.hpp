// What is left of the layers once constant channels are folded and unread ones dropped.
#pragma once

#include "sparse/layer.hpp"

namespace softleap::sparse {

struct Tap {
  int channel, y, x;
  float weight;
};

struct LiveLayer {
  std::vector<Row> rows;  // the channels that something reads; a pool's have no taps
  std::vector<Tap> taps;  // by row, and then by channel. Some belong to no row
  i64 terms = 0;          // those that do
};

std::vector<LiveLayer> live_parts(const std::vector<Layer>& layers,
                                  const std::vector<Shape>& shapes);

}  // namespace softleap::sparse

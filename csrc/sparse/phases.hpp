// A window with a stride is one without, on copies of the image that keep every so many pixels.
#pragma once

#include <algorithm>
#include <vector>

#include "sparse/steps.hpp"

namespace softleap::sparse {

// Along one dimension.
struct Phases {
  std::vector<int> firsts;        // the pixel at which each copy starts
  std::vector<int> copy, offset;  // for each tap: which copy it reads, and how far from the output
  int length;                     // of a copy
  int padding;                    // zeros that a copy needs on either side

  Phases(const Axis& axis, int in, int out) : length((in - 1) / axis.stride + 1) {
    for (int tap = 0; tap < axis.size; ++tap) {
      const int place = tap * axis.dilation - axis.before;
      const int first = (place % axis.stride + axis.stride) % axis.stride;
      const auto known = std::find(firsts.begin(), firsts.end(), first);
      copy.push_back(static_cast<int>(known - firsts.begin()));
      if (known == firsts.end()) firsts.push_back(first);
      offset.push_back((place - first) / axis.stride);
    }
    padding = std::max({0, -offset.front(), out + offset.back() - length});
  }

  int count() const { return static_cast<int>(firsts.size()); }
};

}  // namespace softleap::sparse

// Lays planes out in a workspace.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "sparse/layer.hpp"

namespace softleap::sparse {

inline i64 round_up(i64 value, i64 step) { return (value + step - 1) / step * step; }

class Arena {
 public:
  // Kernels may read `slack` floats before and after any planes, and ignore what they find.
  Arena(int lanes, int group, i64 slack)
      : lanes_(lanes), group_(group), slack_(slack), end_(round_up(slack, kLine)) {}

  // Throws std::length_error when the workspace outgrows 32-bit offsets.
  Planes take(Shape shape, int pitch, int rim) {
    // Only planes of the same form are reused, so padding that was zero stays zero.
    for (auto old = unused_.begin(); old != unused_.end(); ++old) {
      if (Shape{old->channels, old->height, old->width} == shape && old->pitch == pitch &&
          old->rim == rim) {
        const Planes planes = *old;
        unused_.erase(old);
        return planes;
      }
    }
    const i64 gap = pitch - shape.width, rows = i64{shape.height} + rim;
    const i64 lead = round_up((i64{rim} * pitch + gap) * group_, lanes_);
    i64 plane = lead + rows * pitch * group_;
    if (plane > group_) {
      plane = round_up(plane, lanes_) + (group_ == 1 ? lanes_ : 0);  // for a last vector's spill
      if (plane % (8 * kLine) == 0) plane += kLine;  // or channels would collide in the cache
    }
    if (plane > (kMostFloats - end_ - slack_) / shape.channels) throw std::length_error("planes");
    const i64 begin = std::exchange(end_, round_up(end_ + plane * shape.channels, kLine));
    if (gap > 0 || rim > 0) padded.emplace_back(begin, end_);
    return {shape.channels, shape.height, shape.width, pitch, rim, plane, begin + lead};
  }

  void give_back(const Planes& planes) { unused_.push_back(planes); }
  i64 floats() const { return end_ + slack_; }

  std::vector<std::pair<i64, i64>> padded;

 private:
  static constexpr i64 kLine = 16, kMostFloats = i64{1} << 30;
  const i64 lanes_, group_, slack_;
  i64 end_;
  std::vector<Planes> unused_;
};

}  // namespace softleap::sparse

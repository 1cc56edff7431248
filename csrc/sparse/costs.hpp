// Rough processor cycles, for choosing between ways to run. They are counted, not timed, so that
// the choice, and with it the rounding, is the same in every run and at any thread count.
#pragma once

#include "sparse/live.hpp"

namespace softleap::sparse {

double tile_cycles(const std::vector<Layer>& layers, const std::vector<Shape>& shapes,
                   const std::vector<LiveLayer>& live, int lanes, int group);

// PyTorch's, at its best.
double dense_cycles(const std::vector<Layer>& layers, const std::vector<Shape>& shapes, int lanes,
                    i64 examples);

}  // namespace softleap::sparse

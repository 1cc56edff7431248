// A batch as tiles, and the threads that run them.
#pragma once

#include "sparse/plan.hpp"

namespace softleap::sparse {

// Consecutive examples that go through one plan, a tile at a time.
struct Stretch {
  std::shared_ptr<const Plan> plan;
  i64 examples;
  double tile_cycles;

  i64 tiles() const { return (examples - 1) / plan->group + 1; }
  bool is_worth_sharing() const;  // one tile, between threads
};

struct Schedule {
  Shape input, output;
  i64 examples;
  std::vector<Stretch> stretches;  // one or two
  double gain;  // how many times as long PyTorch's dense layers are expected to take

  // False if an input is not finite or is huge, and then `out` is not to be used. Results are the
  // same bits at any thread count, and several threads may call this at once.
  bool run(const float* in, float* out, int threads) const;
};

}  // namespace softleap::sparse

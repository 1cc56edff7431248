// Takes one tile of examples through a plan.
#pragma once

#include "sparse/plan.hpp"

namespace softleap::sparse {

// Memory that outlives a call, so that it stays in the cache and its padding stays zero.
class Workspace {
 public:
  void reserve(i64 floats);  // may throw; the rest do not
  void trim();
  void prepare(const Plan& plan);
  float* planes() const { return partial() + kPartialFloats; }
  float* partial() const { return memory_.get(); }

  static constexpr i64 kPartialFloats = 64 << 10;

 private:
  struct Free {
    void operator()(float* memory) const;
  };
  std::unique_ptr<float, Free> memory_;
  i64 floats_ = -1;
  u64 plan_ = 0;
};

// One of the threads that share a tile. They must all be running, in one parallel region.
struct Member {
  int index, count;
};

// `planes` is the same for all members, and `partial` each one's own. False if this member saw an
// input that is not moderate, and then the output is not to be used.
bool run_tile(const Plan& plan, const float* in, int examples, float* out, float* planes,
              float* partial, Member member);

}  // namespace softleap::sparse

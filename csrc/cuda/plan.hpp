// Packs a checked table into the arguments of GPU launches. Plain C++: it needs no CUDA.
#pragma once

#include <string>
#include <vector>

#include "cuda/arguments.hpp"

namespace softleap {

struct Launch {
  std::string variant;  // what cuda/kernels.cu must be compiled for
  int entries, tiles;
  std::vector<u64> arguments;

  // Points the launch at the table's sums, and at scratch for `tiles` sets of them.
  void direct_sums(double* sums, double* partials);
};

// One launch, unless the segments differ in format or are more than an argument can hold.
std::vector<Launch> plan_launches(int rule, const std::vector<Segment>& table);

}  // namespace softleap

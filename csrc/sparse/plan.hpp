// The steps that take one tile of examples through the layers, in one workspace.
//
// With a group of one example, the lanes of a vector are neighbouring pixels. With more, they are
// the examples.
#pragma once

#include <memory>
#include <utility>
#include <variant>
#include <xsimd/memory/xsimd_aligned_allocator.hpp>

#include "sparse/live.hpp"

namespace softleap::sparse {

// The places of one sweep. Offsets are in floats.
struct Patch {
  int lines, vectors;
  i64 in, out, residual;
};

// On cache lines, so that no vector straddles two.
template <class T>
using Aligned = std::vector<T, xsimd::aligned_allocator<T, 64>>;

// What `Bundles` points to.
struct BundledRows {
  std::vector<int> turns, windows;
  Aligned<int> choices;
  Aligned<float> bias, weights;
};

struct Product {
  Planes in, out;
  std::optional<Planes> residual;
  Activation activation;
  bool pool, fetches;
  int channels, panels;
  std::vector<Row> rows;  // for each panel of columns, one for each channel
  std::vector<Term> terms;
  std::vector<Patch> patches;  // none for one place of one example
  Aligned<float> mask;
  std::optional<BundledRows> bundled;
};

struct Pooling {
  Resampling resampling;
  std::vector<Move> moves;
};

// The input or the output.
struct Port {
  Planes planes;
  std::vector<int> places;  // of each feature, if the examples are in the lanes
};

struct Plan {
  const Kernels* kernels;
  int group;
  u64 id;  // no two plans share one
  Port input, output;
  std::vector<std::variant<Product, Pooling>> steps;
  i64 floats;                               // of workspace
  std::vector<std::pair<i64, i64>> padded;  // stretches of it that must start as zeros
};

// Null if the offsets would not fit in 32 bits.
std::shared_ptr<const Plan> make_plan(const std::vector<Layer>& layers,
                                      const std::vector<Shape>& shapes,
                                      const std::vector<LiveLayer>& live, const Kernels& kernels,
                                      int group);

}  // namespace softleap::sparse

// A run of layers as Python describes it, whatever the size of its input.
#pragma once

#include <optional>
#include <vector>

#include "sparse/steps.hpp"

namespace softleap::sparse {

// In the order of `Kind` in compression/native.py.
enum class Kind { kConvolution, kLinear, kCopy, kMaxPool, kMeanPool };

// Values are numbered: 0 is the input, and i + 1 the result of layer i. The last is the output.
struct Layer {
  Kind kind;
  int input, residual;  // -1 for no residual; a pool has none, and no activation
  Axis y, x;            // size 0 is the whole image
  Activation activation;
  int groups;
  i64 columns;                 // of the weight as a matrix; a linear layer flattens its input
  std::vector<i64> positions;  // of the non-zeros in that matrix, rising
  std::vector<float> weights;
  std::vector<float> bias;  // one for each row

  bool is_pool() const { return kind == Kind::kMaxPool || kind == Kind::kMeanPool; }
};

struct Shape {
  int channels, height, width;

  i64 pixels() const { return i64{height} * width; }
  i64 size() const { return channels * pixels(); }
  bool operator==(const Shape& other) const {
    return channels == other.channels && height == other.height && width == other.width;
  }
};

// Throws std::invalid_argument unless every index and setting is in range.
void check(const std::vector<Layer>& layers);

// The shape of each value; nothing if the layers do not take this input, or it is too large.
std::optional<std::vector<Shape>> shapes_of(const std::vector<Layer>& layers, Shape input);

// A layer's windows, on an input of this shape.
Axis vertical(const Layer& layer, Shape input);
Axis horizontal(const Layer& layer, Shape input);

}  // namespace softleap::sparse

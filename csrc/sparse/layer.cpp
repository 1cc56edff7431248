#include "sparse/layer.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace softleap::sparse {
namespace {

constexpr int kLongest = 1 << 22;       // side of an image: float32 counts its columns exactly
constexpr i64 kLargest = i64{1} << 28;  // values in one example, or non-zeros in one layer

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("a sparse layer has ") + what);
}

bool within(i64 value, i64 low, i64 high) { return low <= value && value <= high; }

void check(const Axis& axis, bool may_be_whole) {
  require(within(axis.size, !may_be_whole, kLongest) && within(axis.stride, 1, kLongest) &&
              within(axis.dilation, 1, kLongest) && within(axis.before, 0, kLongest) &&
              within(axis.after, 0, kLongest),
          "a window out of range");
}

void check_weights(const Layer& layer) {
  const i64 rows = static_cast<i64>(layer.bias.size());
  require(within(rows, 1, kLargest) && within(layer.columns, 1, kLargest), "a size out of range");
  require(layer.groups >= 1 && rows % layer.groups == 0, "groups that do not divide its rows");
  require(layer.positions.size() == layer.weights.size() &&
              static_cast<i64>(layer.weights.size()) <= kLargest,
          "not one position for each weight");
  i64 last = -1;
  for (const i64 position : layer.positions) {
    require(within(position, last + 1, rows * layer.columns - 1),
            "positions that do not rise within its weight");
    last = position;
  }
}

Axis fitted(const Layer& layer, const Axis& axis, int length) {
  if (layer.kind == Kind::kCopy) return {1, 1, 1, 0, 0};
  return layer.kind == Kind::kLinear || axis.size == 0 ? Axis{length, 1, 1, 0, 0} : axis;
}

// 0 where torch would refuse.
i64 length_after(const Layer& layer, const Axis& axis, int length) {
  if (layer.is_pool() && 2 * std::max(axis.before, axis.after) > axis.size) return 0;
  const i64 room = i64{length} + axis.before + axis.after - i64{axis.dilation} * (axis.size - 1);
  return room < 1 ? 0 : (room - 1) / axis.stride + 1;
}

bool fits(i64 channels, i64 height, i64 width) {
  return within(height, 1, kLongest) && within(width, 1, kLongest) &&
         within(channels, 1, kLargest / (height * width));
}

}  // namespace

void check(const std::vector<Layer>& layers) {
  require(!layers.empty(), "to be given");
  int index = 0;
  for (const Layer& layer : layers) {
    require(within(static_cast<int>(layer.kind), 0, static_cast<int>(Kind::kMeanPool)) &&
                within(static_cast<int>(layer.activation.curve), 0,
                       static_cast<int>(Curve::kHardswish)),
            "an unknown kind or activation");
    require(
        within(layer.input, 0, index) && within(layer.residual, -1, layer.is_pool() ? -1 : index),
        "an input that is not yet computed");
    check(layer.y, layer.is_pool());
    check(layer.x, layer.is_pool());
    require(!layer.is_pool() || (layer.y.dilation == 1 && layer.x.dilation == 1), "a dilated pool");
    if (layer.kind == Kind::kConvolution || layer.kind == Kind::kLinear) check_weights(layer);
    ++index;
  }
}

Axis vertical(const Layer& layer, Shape input) { return fitted(layer, layer.y, input.height); }
Axis horizontal(const Layer& layer, Shape input) { return fitted(layer, layer.x, input.width); }

std::optional<std::vector<Shape>> shapes_of(const std::vector<Layer>& layers, Shape input) {
  if (!fits(input.channels, input.height, input.width)) return std::nullopt;
  std::vector<Shape> shapes{input};
  for (const Layer& layer : layers) {
    const Shape in = shapes[layer.input];
    const Axis y = vertical(layer, in), x = horizontal(layer, in);
    const i64 height = length_after(layer, y, in.height), width = length_after(layer, x, in.width);
    i64 channels = in.channels;
    if (layer.kind == Kind::kConvolution || layer.kind == Kind::kLinear) {
      const i64 taps = i64{y.size} * x.size;
      if (layer.columns % taps || layer.columns / taps * layer.groups != in.channels) {
        return std::nullopt;
      }
      channels = static_cast<i64>(layer.bias.size());
    }
    if (!fits(channels, height, width)) return std::nullopt;
    shapes.push_back(
        {static_cast<int>(channels), static_cast<int>(height), static_cast<int>(width)});
    if (layer.residual >= 0 && !(shapes[layer.residual] == shapes.back())) return std::nullopt;
  }
  return shapes;
}

}  // namespace softleap::sparse

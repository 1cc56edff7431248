#include "sparse/live.hpp"

#include <algorithm>

namespace softleap::sparse {
namespace {

using Constants = std::vector<std::optional<float>>;  // by channel

bool pads(const Axis& axis) { return axis.before > 0 || axis.after > 0; }

// Calls `take` with the row and tap of each weight, in order.
template <class Take>
void each_tap(const Layer& layer, Shape in, Take take) {
  if (layer.kind == Kind::kCopy) {
    for (int channel = 0; channel < in.channels; ++channel) take(channel, Tap{channel, 0, 0, 1});
    return;
  }
  const int width = horizontal(layer, in).size, area = vertical(layer, in).size * width;
  const int group_rows = static_cast<int>(layer.bias.size()) / layer.groups;
  int row = 0, first_channel = 0;
  for (size_t k = 0; k < layer.positions.size(); ++k) {
    while (layer.positions[k] >= (row + 1) * layer.columns) {
      first_channel = ++row / group_rows * (in.channels / layer.groups);
    }
    const int column = static_cast<int>(layer.positions[k] - row * layer.columns);
    const int place = column % area;
    take(row, Tap{first_channel + column / area, place / width, place % width, layer.weights[k]});
  }
}

LiveLayer fold(const Layer& layer, Shape in, const Constants& given, Constants& made) {
  // Beside zero padding, a constant is not the same at every place.
  const bool padded = pads(vertical(layer, in)) || pads(horizontal(layer, in));
  const int channels = static_cast<int>(made.size());
  LiveLayer live;
  for (int c = 0; c < channels; ++c) live.rows.push_back({c, 0, 0, 0});
  if (layer.is_pool()) {
    if (layer.kind == Kind::kMaxPool || !padded) made = given;
    return live;
  }
  if (layer.kind != Kind::kCopy) {
    for (Row& row : live.rows) row.bias = layer.bias[row.channel];
  }
  live.taps.reserve(layer.weights.size());
  each_tap(layer, in, [&](int channel, const Tap& tap) {
    Row& row = live.rows[channel];
    if (const auto constant = given[tap.channel]; constant && (*constant == 0 || !padded)) {
      row.bias += tap.weight * *constant;
      return;
    }
    if (row.begin == row.end) row.begin = static_cast<int>(live.taps.size());
    live.taps.push_back(tap);
    row.end = static_cast<int>(live.taps.size());
  });
  const Activation& activation = layer.activation;
  for (const Row& row : live.rows) {
    if (row.begin == row.end && layer.residual < 0 && activation.curve == Curve::kClamp) {
      made[row.channel] = std::min(std::max(row.bias, activation.low), activation.high);
    }
  }
  return live;
}

}  // namespace

std::vector<LiveLayer> live_parts(const std::vector<Layer>& layers,
                                  const std::vector<Shape>& shapes) {
  std::vector<Constants> constants;
  std::vector<std::vector<char>> read;
  for (const Shape& shape : shapes) {
    constants.emplace_back(shape.channels);
    read.emplace_back(shape.channels, &shape == &shapes.back());
  }
  std::vector<LiveLayer> parts;
  for (size_t i = 0; i < layers.size(); ++i) {
    const int input = layers[i].input;
    parts.push_back(fold(layers[i], shapes[input], constants[input], constants[i + 1]));
  }
  for (size_t i = layers.size(); i-- > 0;) {
    const Layer& layer = layers[i];
    std::vector<Row>& rows = parts[i].rows;
    const auto unread = [&](const Row& row) { return !read[i + 1][row.channel]; };
    rows.erase(std::remove_if(rows.begin(), rows.end(), unread), rows.end());
    for (const Row& row : rows) {
      if (layer.is_pool()) read[layer.input][row.channel] = true;
      if (layer.residual >= 0) read[layer.residual][row.channel] = true;
      for (int k = row.begin; k < row.end; ++k) read[layer.input][parts[i].taps[k].channel] = true;
      parts[i].terms += row.end - row.begin;
    }
  }
  return parts;
}

}  // namespace softleap::sparse

#include "sparse/network.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/dispatch.hpp"
#include "sparse/costs.hpp"

namespace softleap::sparse {
namespace {

constexpr size_t kKeptShapes = 4;
constexpr i64 kLargestTile = 4 << 20;  // floats in one value, with examples in the lanes

std::vector<int> possible_groups(const std::vector<Shape>& shapes, int lanes) {
  i64 pixels = 0, size = 0;
  for (const Shape& shape : shapes) {
    pixels = std::max(pixels, shape.pixels());
    size = std::max(size, shape.size());
  }
  // With no pixels, only more examples can fill the registers.
  const int widest = pixels > 1 ? lanes : std::min(64, 8 * lanes);
  std::vector<int> groups{1};
  for (int group = lanes; group <= widest && size * group <= kLargestTile; group *= 2) {
    groups.push_back(group);
  }
  return groups;
}

}  // namespace

Network::Network(std::vector<Layer> layers) : layers_(std::move(layers)) { check(layers_); }

Network::Sized* Network::sized(Shape input, std::vector<LiveLayer>& live) {
  const Kernels& kernels = sparse_kernels();
  for (Sized& known : recent_) {
    if (known.kernels == &kernels && known.shapes.front() == input) return &known;
  }
  const auto shapes = shapes_of(layers_, input);
  if (!shapes) return nullptr;
  live = live_parts(layers_, *shapes);
  Sized made{&kernels, *shapes, {}};
  for (const int group : possible_groups(*shapes, kernels.lanes)) {
    made.tiles.push_back({group, tile_cycles(layers_, *shapes, live, kernels.lanes, group), {}});
  }
  if (recent_.size() == kKeptShapes) recent_.pop_front();
  return &recent_.emplace_back(std::move(made));
}

std::optional<Schedule> Network::schedule(i64 examples, Shape input, int threads, int group) {
  std::vector<LiveLayer> live;  // as large as the weights, so made only when needed
  Sized* const known = examples > 0 ? sized(input, live) : nullptr;
  if (known == nullptr) return std::nullopt;
  const auto stretch_of = [&](Tile& tile, i64 count) {
    if (!tile.plan) {
      if (live.empty()) live = live_parts(layers_, known->shapes);
      tile.plan = make_plan(layers_, known->shapes, live, *known->kernels, tile.group);
    }
    return Stretch{tile.plan, count, tile.cycles};
  };

  // The best kind of tile for as many examples as fill it, and then the best for the rest.
  Schedule made{input, known->shapes.back(), examples, {}, 0};
  double cycles = 0;
  for (i64 left = examples; left > 0;) {
    const auto leaves = [&](const Tile& t) { return made.stretches.empty() && left >= t.group; };
    const auto cost = [&](const Tile& t) {
      if (group != 0) return 1.0 * std::abs(t.group - group);
      const double tiles = static_cast<double>(left) / t.group;
      return t.cycles * (leaves(t) ? tiles : std::ceil(tiles));
    };
    auto tile = std::min_element(known->tiles.begin(), known->tiles.end(),
                                 [&](const Tile& a, const Tile& b) { return cost(a) < cost(b); });
    Stretch stretch = stretch_of(*tile, leaves(*tile) ? left - left % tile->group : left);
    if (!stretch.plan) return std::nullopt;
    cycles += stretch.tile_cycles * static_cast<double>(stretch.tiles());
    // Tiles of two vectors or more all give the same bits, so idle threads may have smaller ones.
    while (stretch.plan && stretch.tiles() < threads && !stretch.is_worth_sharing() &&
           tile->group > 2 * known->kernels->lanes) {
      stretch = stretch_of(*--tile, stretch.examples);
    }
    if (!stretch.plan) return std::nullopt;
    made.stretches.push_back(stretch);
    left -= stretch.examples;
  }
  made.gain = dense_cycles(layers_, known->shapes, known->kernels->lanes, examples) / cycles;
  return made;
}

}  // namespace softleap::sparse

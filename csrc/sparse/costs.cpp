#include "sparse/costs.hpp"

#include <algorithm>
#include <cmath>

namespace softleap::sparse {

double tile_cycles(const std::vector<Layer>& layers, const std::vector<Shape>& shapes,
                   const std::vector<LiveLayer>& live, int lanes, int group) {
  const auto vectors = [&](Shape shape) {
    if (group > 1) return static_cast<double>(shape.pixels()) * group / lanes;
    return std::ceil(shape.height * (shape.width + 1.0) / lanes);
  };
  const auto pass = [&](Shape shape) { return shape.channels * (3 * vectors(shape) + 2); };
  double cycles = pass(shapes.front()) + pass(shapes.back());
  for (size_t i = 0; i < layers.size(); ++i) {
    const Shape in = shapes[layers[i].input], out = shapes[i + 1];
    const double rows = static_cast<double>(live[i].rows.size()), places = vectors(out);
    if (layers[i].is_pool()) {
      cycles +=
          rows * (group > 1 ? vectors(in) : 5 * in.height * std::ceil(1. * out.width / lanes));
      continue;
    }
    const double terms = static_cast<double>(live[i].terms);
    if (group == 1 && out.pixels() == 1) {
      // Bundles cost something for the zeros too; scalars do not.
      const double bundled =
          (4 * terms + 3.0 / lanes * rows * static_cast<double>(in.size())) / lanes;
      cycles += std::min(1.3 * terms, lanes >= 8 ? bundled : INFINITY) + 4 * rows;
      continue;
    }
    // A vector of pixels straddles two cache lines. Vectors of examples do not, but they take so
    // much more room that those of a large image come from the outer cache.
    const double bytes = 4.0 * lanes * in.channels * vectors(in);
    const double term = group == 1 ? 1.2 : bytes > 4e6 ? 2.5 : bytes > 1e6 ? 1.2 : 0.8;
    cycles += terms * (term * places + 1) + rows * (2 * places + 15);
  }
  return cycles;
}

double dense_cycles(const std::vector<Layer>& layers, const std::vector<Shape>& shapes, int lanes,
                    i64 examples) {
  const double count = static_cast<double>(examples);
  double cycles = 0;
  for (size_t i = 0; i < layers.size(); ++i) {
    const Layer& layer = layers[i];
    const double weights =
        static_cast<double>(layer.bias.size()) * static_cast<double>(layer.columns);
    const double places = count * static_cast<double>(shapes[i + 1].pixels());
    const double values =
        count * static_cast<double>(shapes[layer.input].size() + shapes[i + 1].size());
    const bool image = layer.kind != Kind::kLinear && layer.kind != Kind::kCopy;
    // A matrix product first packs the weights. One example only reads them, from some cache.
    const double per_weight = places > 1 || weights > 1e6 ? 0.5 : 0.25;
    const double call = image ? 40e3 : 12e3;
    cycles += call + weights * (0.6 * places / lanes + per_weight) + values * (image ? 0.5 : 0.1);
  }
  return cycles;
}

}  // namespace softleap::sparse

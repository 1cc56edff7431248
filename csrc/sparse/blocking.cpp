#include "sparse/blocking.hpp"

#include <algorithm>
#include <climits>
#include <cstring>

namespace softleap::sparse {
namespace {

constexpr i64 kCacheBytes[] = {32 << 10, 384 << 10};  // what a panel may take of each level
constexpr i64 kFarBytes = 3 << 20;                    // an output this large is in neither

// Calls `take` with the start and length of nearly equal parts, each a multiple of `unit`.
template <class Take>
void split(i64 length, int most, int unit, Take take) {
  const i64 units = length / unit, parts = (units - 1) / (most / unit) + 1;
  for (i64 part = 0; part < parts; ++part) {
    const i64 begin = units * part / parts, end = units * (part + 1) / parts;
    take(begin * unit, static_cast<int>(end - begin) * unit);
  }
}

// The image is one long line, with the gaps between its rows computed and then masked.
void cut_pixels(Product& product, Shape shape, const Kernels& kernels) {
  const i64 pitch = product.out.pitch, lanes = kernels.lanes;
  const i64 vectors = ((shape.height - 1) * pitch + shape.width - 1) / lanes + 1;
  product.fetches = product.out.plane * product.out.channels * 4 > kFarBytes;
  product.mask.assign(vectors * lanes, 0);
  for (int y = 0; y < shape.height; ++y) {
    std::memset(&product.mask[y * pitch], 0xFF, shape.width * sizeof(float));
  }
  split(vectors, kernels.line, 1, [&](i64 first, int count) {
    product.patches.push_back({1, count, first * lanes, first * lanes, first * lanes});
  });
}

void cut_examples(Product& product, Shape shape, const Kernels& kernels, i64 group) {
  const int shrink = product.pool ? 2 : 1, height = shape.height / shrink * shrink;
  const i64 lanes = kernels.lanes, vectors = shape.width / shrink * shrink * group / lanes;
  const i64 residual_pitch = product.residual ? product.residual->pitch : 0;
  for (i64 y = 0; y < height; y += 2) {
    const int lines = y + 1 < height ? 2 : 1;
    split(vectors, lines == 2 ? kernels.pair : kernels.line, shrink, [&](i64 first, int count) {
      const i64 x = first * lanes;
      product.patches.push_back({lines, count, y * product.in.pitch * group + x,
                                 (y * product.out.pitch * group + x) / shrink,
                                 y * residual_pitch * group + x});
    });
  }
}

// The panel of each plane of the input. A panel pays if each row has enough terms in it to cover
// the cost of putting its sums away and taking them up again.
std::vector<int> panel_of_planes(const Product& product, const LiveLayer& live, i64 lanes,
                                 i64 group) {
  const i64 least_terms = group == 1 ? 12 : 6;
  std::vector<int> panel(product.in.channels, 0);
  if (product.patches.empty() || live.terms == 0) return panel;

  std::vector<char> read(panel.size());
  int top = INT_MAX, bottom = INT_MIN, left = INT_MAX, right = INT_MIN;
  for (const Row& row : live.rows) {
    for (int k = row.begin; k < row.end; ++k) {
      const Tap& tap = live.taps[k];
      read[tap.channel] = true;
      top = std::min(top, tap.y), bottom = std::max(bottom, tap.y);
      left = std::min(left, tap.x), right = std::max(right, tap.x);
    }
  }
  const i64 line = product.patches.back().vectors * lanes + (right - left) * group;
  const i64 lines = product.patches.front().lines + bottom - top;
  const i64 floats = line + (lines - 1) * std::min(line, product.in.pitch * group);
  const i64 planes = std::count(read.begin(), read.end(), true);
  for (const i64 bytes : kCacheBytes) {
    const i64 panels = std::min(planes, (planes * floats * 4 - 1) / bytes + 1);
    if (live.terms < least_terms * panels * product.channels) continue;
    i64 seen = 0;
    for (size_t c = 0; c < panel.size(); ++c) {
      panel[c] = static_cast<int>(std::min(seen, planes - 1) * panels / planes);
      seen += read[c];
    }
    break;
  }
  return panel;
}

}  // namespace

void cut_places(Product& product, Shape shape, const Kernels& kernels, int group) {
  if (group > 1) return cut_examples(product, shape, kernels, group);
  if (shape.pixels() > 1) cut_pixels(product, shape, kernels);
}

void cut_columns(Product& product, const LiveLayer& live, const Kernels& kernels, int group) {
  product.channels = static_cast<int>(live.rows.size());
  const std::vector<int> panel = panel_of_planes(product, live, kernels.lanes, group);
  product.panels = panel.back() + 1;
  product.terms.reserve(live.terms);
  std::vector<Row> rest = live.rows;
  for (int p = 0; p < product.panels; ++p) {
    for (Row& row : rest) {
      const int begin = static_cast<int>(product.terms.size());
      for (; row.begin < row.end && panel[live.taps[row.begin].channel] <= p; ++row.begin) {
        const Tap& tap = live.taps[row.begin];
        const i64 pixel = i64{tap.y} * product.in.pitch + tap.x;
        product.terms.push_back(
            {static_cast<int>(tap.channel * product.in.plane + pixel * group), tap.weight});
      }
      product.rows.push_back(
          {row.channel, begin, static_cast<int>(product.terms.size()), row.bias});
    }
  }
}

}  // namespace softleap::sparse

#include "sparse/plan.hpp"

#include <atomic>

#include "sparse/arena.hpp"
#include "sparse/blocking.hpp"
#include "sparse/bundling.hpp"
#include "sparse/phases.hpp"

namespace softleap::sparse {
namespace {

// What a value's readers ask of its planes.
struct Needs {
  int pitch, rim = 0, readers = 0;
};

bool halves(const Axis& axis) {
  return axis.size == 2 && axis.stride == 2 && axis.before == 0 && axis.after == 0;
}

// How far a kernel may read beyond an image: two vectors, and a pool's padding.
i64 slack_for(const std::vector<Layer>& layers, int lanes) {
  int padding = 0;
  for (const Layer& layer : layers) padding = std::max({padding, layer.x.before, layer.x.after});
  return 2 * lanes + padding;
}

class Planner {
 public:
  Planner(const std::vector<Layer>& layers, const std::vector<Shape>& shapes,
          const Kernels& kernels, int group)
      : layers_(layers),
        shapes_(shapes),
        arena_(kernels.lanes, group, slack_for(layers, kernels.lanes)),
        planes_(shapes.size()) {
    plan_.kernels = &kernels;
    plan_.group = group;
  }

  Plan make(const std::vector<LiveLayer>& live) {
    find_needs();
    planes_[0] = take(0);
    plan_.input = port(planes_[0]);
    for (size_t i = 0; i < layers_.size(); ++i) {
      const Layer& layer = layers_[i];
      if (layer.is_pool()) {
        add_pool(i, live[i]);
      } else if (pools_at_once(i)) {
        add_product(i, live[i], true);
        ++i;
      } else {
        add_product(i, live[i], false);
      }
      for (const int value : {layer.input, layer.residual}) {
        if (value >= 0 && --needs_[value].readers == 0) arena_.give_back(planes_[value]);
      }
    }
    plan_.output = port(planes_.back());
    plan_.floats = arena_.floats();
    plan_.padded = arena_.padded;
    static std::atomic<u64> made = 0;
    plan_.id = ++made;
    return std::move(plan_);
  }

 private:
  struct Window {
    Axis y, x;
    bool strided() const { return y.stride > 1 || x.stride > 1; }
  };

  Window window(size_t i) const {
    const Shape in = shapes_[layers_[i].input];
    return {vertical(layers_[i], in), horizontal(layers_[i], in)};
  }

  // With pixels in the lanes, a product's input, output and residual have one pitch.
  bool shares_pitch(size_t i) const { return plan_.group == 1 && shapes_[i + 1].pixels() > 1; }

  int pitch_to_read(size_t i, const Phases& x) const {
    if (!shares_pitch(i)) return x.length + x.padding;
    // If rows are whole vectors, the taps straight above and below a pixel are aligned with it.
    const int least = std::max(x.length + x.padding, needs_[i + 1].pitch);
    const int whole = static_cast<int>(round_up(least, plan_.kernels->lanes));
    return x.padding > 0 && 15 * (whole - least) <= least ? whole : least;
  }

  void find_needs() {
    for (const Shape& shape : shapes_) needs_.push_back({shape.width});
    for (size_t i = layers_.size(); i-- > 0;) {
      const Layer& layer = layers_[i];
      const Shape in = shapes_[layer.input], out = shapes_[i + 1];
      Needs& input = needs_[layer.input];
      ++input.readers;
      if (layer.residual >= 0) {
        Needs& residual = needs_[layer.residual];
        ++residual.readers;
        if (shares_pitch(i)) residual.pitch = std::max(residual.pitch, needs_[i + 1].pitch);
      }
      const Window w = window(i);
      if (layer.is_pool() || out.pixels() == 1 || w.strided()) continue;
      input.pitch = std::max(input.pitch, pitch_to_read(i, Phases(w.x, in.width, out.width)));
      input.rim = std::max(input.rim, Phases(w.y, in.height, out.height).padding);
    }
  }

  Planes take(size_t value) {
    return arena_.take(shapes_[value], needs_[value].pitch, needs_[value].rim);
  }

  Port port(const Planes& planes) const {
    Port made{planes, {}};
    for (int c = 0; c < planes.channels && plan_.group > 1; ++c) {
      for (i64 y = 0; y < planes.height; ++y) {
        for (int x = 0; x < planes.width; ++x) {
          const i64 pixel = y * planes.pitch + x;
          made.places.push_back(static_cast<int>(c * planes.plane + pixel * plan_.group));
        }
      }
    }
    return made;
  }

  // Whether the next layer is a 2 x 2 pool that the product can do in its registers.
  bool pools_at_once(size_t i) const {
    if (plan_.group != plan_.kernels->lanes || i + 1 == layers_.size()) return false;
    const Layer &layer = layers_[i], &next = layers_[i + 1];
    return next.kind == Kind::kMaxPool && next.input == static_cast<int>(i + 1) && halves(next.y) &&
           halves(next.x) && needs_[i + 1].readers == 1 && layer.residual < 0 &&
           layer.activation.curve == Curve::kClamp;
  }

  void resample(const Planes& in, const Planes& out, Window w, bool largest,
                std::vector<Move> moves) {
    const float scale = largest ? 1 : static_cast<float>(1.0 / w.y.size / w.x.size);
    plan_.steps.push_back(
        Pooling{{in, out, w.y, w.x, largest, scale, plan_.group}, std::move(moves)});
  }

  static std::vector<Move> in_place(const LiveLayer& live) {
    std::vector<Move> moves;
    for (const Row& row : live.rows) moves.push_back({row.channel, row.channel, 0, 0});
    return moves;
  }

  void add_pool(size_t i, const LiveLayer& live) {
    planes_[i + 1] = take(i + 1);
    resample(planes_[layers_[i].input], planes_[i + 1], window(i),
             layers_[i].kind == Kind::kMaxPool, in_place(live));
  }

  // A single output needs no padding: its taps that fall outside the image are dropped.
  static void aim_at_one_pixel(LiveLayer& live, Window w, Shape in) {
    live.terms = 0;
    for (Row& row : live.rows) {
      const int end = std::exchange(row.end, row.begin);
      for (int k = row.begin; k < end; ++k) {
        Tap tap = live.taps[k];
        tap.y = tap.y * w.y.dilation - w.y.before;
        tap.x = tap.x * w.x.dilation - w.x.before;
        if (tap.y < 0 || tap.y >= in.height || tap.x < 0 || tap.x >= in.width) continue;
        live.taps[row.end++] = tap;
        ++live.terms;
      }
    }
  }

  // Returns the planes that the taps then point into: the input's, or its phases.
  Planes aim(size_t i, LiveLayer& live) {
    const Shape in = shapes_[layers_[i].input], out = shapes_[i + 1];
    const Planes& given = planes_[layers_[i].input];
    const Window w = window(i);
    if (out.pixels() == 1) return aim_at_one_pixel(live, w, in), given;

    const Phases y(w.y, in.height, out.height), x(w.x, in.width, out.width);
    const i64 copies = i64{y.count()} * x.count();
    if (copies * in.channels > (1 << 30)) throw std::length_error("phases");
    std::vector<char> made(copies * in.channels);
    std::vector<Move> moves;
    for (const Row& row : live.rows) {
      for (int k = row.begin; k < row.end; ++k) {
        Tap& tap = live.taps[k];
        const int down = y.copy[tap.y], right = x.copy[tap.x];
        const int plane = (tap.channel * y.count() + down) * x.count() + right;
        if (!std::exchange(made[plane], true)) {
          moves.push_back({tap.channel, plane, y.firsts[down], x.firsts[right]});
        }
        tap = {plane, y.offset[tap.y], x.offset[tap.x], tap.weight};
      }
    }
    if (!w.strided()) return given;
    std::sort(moves.begin(), moves.end(), [](Move a, Move b) { return a.to < b.to; });
    const Shape shape{static_cast<int>(made.size()), y.length, x.length};
    const Planes phases = arena_.take(shape, pitch_to_read(i, x), y.padding);
    resample(given, phases, {{1, w.y.stride, 1, 0, 0}, {1, w.x.stride, 1, 0, 0}}, false, moves);
    borrowed_.push_back(phases);
    return phases;
  }

  Planes residual_of(size_t i, const LiveLayer& live, int pitch) {
    const Planes& given = planes_[layers_[i].residual];
    if (!shares_pitch(i) || given.pitch == pitch) return given;
    const Planes copy = arena_.take(shapes_[i + 1], pitch, 0);
    resample(given, copy, {{1, 1, 1, 0, 0}, {1, 1, 1, 0, 0}}, false, in_place(live));
    borrowed_.push_back(copy);
    return copy;
  }

  void add_product(size_t i, LiveLayer live, bool pool) {
    const size_t result = i + 1 + pool;
    Product product{};
    product.activation = layers_[i].activation;
    product.pool = pool;
    product.in = aim(i, live);
    if (layers_[i].residual >= 0) product.residual = residual_of(i, live, product.in.pitch);
    if (shares_pitch(i)) needs_[result].pitch = product.in.pitch;
    product.out = planes_[result] = take(result);
    cut_places(product, shapes_[i + 1], *plan_.kernels, plan_.group);
    cut_columns(product, live, *plan_.kernels, plan_.group);
    if (product.patches.empty()) bundle_rows(product, *plan_.kernels);
    plan_.steps.push_back(std::move(product));
    for (const Planes& planes : std::exchange(borrowed_, {})) arena_.give_back(planes);
  }

  const std::vector<Layer>& layers_;
  const std::vector<Shape>& shapes_;
  Arena arena_;
  std::vector<Needs> needs_;
  std::vector<Planes> planes_, borrowed_;
  Plan plan_;
};

}  // namespace

std::shared_ptr<const Plan> make_plan(const std::vector<Layer>& layers,
                                      const std::vector<Shape>& shapes,
                                      const std::vector<LiveLayer>& live, const Kernels& kernels,
                                      int group) {
  try {
    return std::make_shared<const Plan>(Planner(layers, shapes, kernels, group).make(live));
  } catch (const std::length_error&) {
    return nullptr;
  }
}

}  // namespace softleap::sparse

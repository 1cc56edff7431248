// Pooling, and the copies that turn a strided convolution into a plain one.
#pragma once

#include "sparse/lanes.hpp"

namespace softleap::sparse {
namespace {

// The part of a window that lies inside the image.
struct Span {
  int begin, end;
  SOFTLEAP_INLINE Span(const Axis& axis, int place, int shift, int length) {
    const int first = place * axis.stride - axis.before + shift;
    begin = first < 0 ? 0 : first;
    end = first + axis.size > length ? length : first + axis.size;
  }
};

template <bool Largest>
struct Reduction {
  static SOFTLEAP_INLINE Floats none() { return Floats(Largest ? -INFINITY : 0.f); }
  static SOFTLEAP_INLINE Floats join(Floats a, Floats b) { return Largest ? max(a, b) : a + b; }

  // Down a column of vectors.
  static SOFTLEAP_INLINE Floats down(const float* top, Span rows, i64 pitch) {
    Floats result = none();
    for (int y = rows.begin; y < rows.end; ++y) result = join(result, load(top + y * pitch));
    return result;
  }
};

template <bool Largest>
void resample_examples(const Resampling& r, const Move& move, const float* in, float* out) {
  using R = Reduction<Largest>;
  const Floats scale(r.scale);
  const i64 group = r.group, pitch = r.in.pitch * group;
  for (int y = 0; y < r.out.height; ++y) {
    const Span rows(r.y, y, move.down, r.in.height);
    for (int x = 0; x < r.out.width; ++x) {
      const Span columns(r.x, x, move.right, r.in.width);
      for (int lane = 0; lane < group; lane += kLanes) {
        Floats result = R::none();
        for (int k = columns.begin; k < columns.end; ++k) {
          result = R::join(result, R::down(in + k * group + lane, rows, pitch));
        }
        (result * scale).store_unaligned(out + (y * r.out.pitch + x) * group + lane);
      }
    }
  }
}

// Column `first`, and every `stride`th after it, reduced over some rows. Lanes that fall outside
// the image hold anything.
template <bool Largest>
SOFTLEAP_INLINE Floats columns_from(const Resampling& r, const float* in, int first, Span rows) {
  using R = Reduction<Largest>;
  if (r.x.stride == 1) return R::down(in + first, rows, r.in.pitch);
  if (r.x.stride == 2) {
    return every_other<0>(R::down(in + first, rows, r.in.pitch),
                          R::down(in + first + kLanes, rows, r.in.pitch));
  }
  Floats result = R::none();
  for (int y = rows.begin; y < rows.end; ++y) {
    float picked[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const i64 x = first + i64{lane} * r.x.stride;
      picked[lane] = x >= 0 && x < r.in.width ? in[y * r.in.pitch + x] : 0;
    }
    result = R::join(result, load(picked));
  }
  return result;
}

// Which of the columns `first`, `first + stride` and so on lie in the image.
SOFTLEAP_INLINE auto inside(const Resampling& r, int first) {
  const Floats columns = fma(lane_numbers(), splat<Floats>(r.x.stride), splat<Floats>(first));
  return (columns >= Floats(0.f)) & (columns < splat<Floats>(r.in.width));
}

// A vector of windows of any size.
template <bool Largest>
struct AnyWindows {
  using R = Reduction<Largest>;
  const Resampling& r;
  int first;

  SOFTLEAP_INLINE AnyWindows(const Resampling& r, int first) : r(r), first(first) {}

  SOFTLEAP_INLINE Floats operator()(const float* in, Span rows) const {
    Floats result = R::none();
    for (int k = first; k < first + r.x.size; ++k) {
      result =
          R::join(result, select(inside(r, k), columns_from<Largest>(r, in, k, rows), R::none()));
    }
    return result;
  }
};

// The usual ones, which have a stride of 2 and a width of up to 3.
template <bool Largest, int Width>
struct HalvingWindows {
  using R = Reduction<Largest>;
  Floats::batch_bool_type valid[Width];
  i64 first, pitch;

  SOFTLEAP_INLINE HalvingWindows(const Resampling& r, int first) : first(first), pitch(r.in.pitch) {
    for (int k = 0; k < Width; ++k) valid[k] = inside(r, first + k);
  }

  SOFTLEAP_INLINE Floats operator()(const float* in, Span rows) const {
    constexpr int kLoads = Width == 3 ? 4 : 2;
    Floats down[4] = {R::none(), R::none(), R::none(), R::none()};
    for (int y = rows.begin; y < rows.end; ++y) {
      SOFTLEAP_UNROLL_ALL
      for (int i = 0; i < kLoads; ++i) {
        down[i] = R::join(down[i], load(in + y * pitch + first + i % 2 * kLanes + i / 2 * 2));
      }
    }
    Floats result = select(valid[0], every_other<0>(down[0], down[1]), R::none());
    if constexpr (Width > 1) {
      result = R::join(result, select(valid[1], every_other<1>(down[0], down[1]), R::none()));
    }
    if constexpr (Width > 2) {
      result = R::join(result, select(valid[2], every_other<0>(down[2], down[3]), R::none()));
    }
    return result;
  }
};

// A row's last vector spills zeros on what follows it, which is padding or is written later.
template <class Windows>
void resample_pixels(const Resampling& given, const Move& move, const float* in, float* out) {
  const Resampling r = given;
  const int down = move.down, right = move.right;
  const Floats scale(r.scale);
  for (int x = (r.out.width - 1) / kLanes * kLanes; x >= 0; x -= kLanes) {
    const Windows windows(r, x * r.x.stride - r.x.before + right);
    const auto kept = lane_numbers() < splat<Floats>(r.out.width - x);
    for (int y = 0; y < r.out.height; ++y) {
      const Floats result = windows(in, Span(r.y, y, down, r.in.height)) * scale;
      if (r.out.plane == 1) {
        *out = result.get(0);
      } else {
        select(kept, result, Floats(0.f)).store_unaligned(out + y * r.out.pitch + x);
      }
    }
  }
}

// Windows of one pixel, too far apart for vectors to help.
void pick_pixels(const Resampling& r, const Move& move, const float* in, float* out) {
  const i64 stride = r.x.stride, first = move.right;
  const i64 columns = (r.in.width - first + stride - 1) / stride;
  for (i64 y = 0; y < r.out.height; ++y, out += r.out.pitch) {
    const i64 row = y * r.y.stride + move.down, count = row < r.in.height ? columns : 0;
    for (i64 x = 0; x < count; ++x) out[x] = in[row * r.in.pitch + first + x * stride];
    for (i64 x = count; x < r.out.width; ++x) out[x] = 0;
  }
}

template <bool Largest>
auto resampler(const Resampling& r) {
  if (r.group > 1) return resample_examples<Largest>;
  if (r.x.stride > 2 && r.x.size == 1 && r.y.size == 1) return pick_pixels;
  if (r.x.stride != 2 || r.x.size > 3) return resample_pixels<AnyWindows<Largest>>;
  if (r.x.size == 1) return resample_pixels<HalvingWindows<Largest, 1>>;
  if (r.x.size == 2) return resample_pixels<HalvingWindows<Largest, 2>>;
  return resample_pixels<HalvingWindows<Largest, 3>>;
}

void resample(const Resampling& r, const Move* moves, int count, float* workspace) {
  const auto run = r.largest ? resampler<true>(r) : resampler<false>(r);
  for (const Move* move = moves; move != moves + count; ++move) {
    run(r, *move, workspace + r.in.start + move->from * r.in.plane,
        workspace + r.out.start + move->to * r.out.plane);
  }
}

}  // namespace
}  // namespace softleap::sparse

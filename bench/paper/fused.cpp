// The CNNs' layers for one thread, on channels-last float32: see fused.py.
#include <algorithm>
#include <cstring>
#include <vector>

namespace {

#ifdef __AVX512F__
constexpr long kLanes = 16;
#else
constexpr long kLanes = 8;
#endif
typedef float Vec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

Vec& at(float* place) { return *reinterpret_cast<Vec*>(place); }
const Vec& at(const float* place) { return *reinterpret_cast<const Vec*>(place); }

struct Strided {
  const float* data;
  long row, column;
};

template <int kRows>
void multiply_rows(Strided a, const float* b, float* c, long depth, long width, bool adds) {
  for (long column = 0; column < width; column += 2 * kLanes) {
    Vec sums[kRows][2] = {};
    for (long k = 0; k < depth; ++k) {
      const Vec left = at(b + k * width + column), right = at(b + k * width + column + kLanes);
#pragma GCC unroll 6
      for (int i = 0; i < kRows; ++i) {
        sums[i][0] += a.data[i * a.row + k * a.column] * left;
        sums[i][1] += a.data[i * a.row + k * a.column] * right;
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < 2 * kRows; ++i) {
      Vec& out = at(c + i / 2 * width + column + i % 2 * kLanes);
      out = adds ? out + sums[i / 2][i % 2] : sums[i / 2][i % 2];
    }
  }
}

// c = a b, or c += a b. The width is a multiple of 32.
template <int kRows = 6>
void multiply(Strided a, const float* b, float* c, long rows, long depth, long width, bool adds) {
  for (; rows >= kRows; rows -= kRows, a.data += kRows * a.row, c += kRows * width) {
    multiply_rows<kRows>(a, b, c, depth, width, adds);
  }
  if constexpr (kRows > 1) multiply<kRows - 1>(a, b, c, rows, depth, width, adds);
}

// Lavin and Gray's F(4, 3), and the transposes that give its gradients.
constexpr float kInput[6][6] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
                                {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
constexpr float kOutput[4][6] = {
    {1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};
constexpr long kPlanes = 36, kTiles = 48;

template <auto& kMatrix, int kSide, bool kTransposed>
[[gnu::always_inline]] inline void transform(const Vec* from, long stride, Vec* to, long step) {
#pragma GCC unroll 6
  for (int i = 0; i < (kTransposed ? 6 : kSide); ++i) {
    Vec sum = -Vec{};  // adding to minus zero costs nothing
#pragma GCC unroll 6
    for (int j = 0; j < (kTransposed ? kSide : 6); ++j) {
      const float factor = kTransposed ? kMatrix[j][i] : kMatrix[i][j];
      if (factor != 0) sum += factor * from[j * stride];
    }
    to[i * step] = sum;
  }
}

struct Images {
  float* data;
  long count, height, width, channels;

  long tiles_across() const { return (width + 3) / 4; }
  long tiles_down() const { return (height + 3) / 4; }
  long tiles() const { return count * tiles_down() * tiles_across(); }

  float* pixel(long image, long row, long column) const {
    const bool inside = 0 <= row && row < height && 0 <= column && column < width;
    return inside ? data + ((image * height + row) * width + column) * channels : nullptr;
  }

  // An input tile has a border of one pixel. Pixels outside the image are null.
  template <int kSide>
  void tile(long number, float* (&pixels)[kSide * kSide]) const {
    const long line = number / tiles_across(), border = (kSide - 4) / 2;
    const long top = line % tiles_down() * 4 - border, left = number % tiles_across() * 4 - border;
    for (int i = 0; i < kSide * kSide; ++i) {
      pixels[i] = pixel(line / tiles_down(), top + i / kSide, left + i % kSide);
    }
  }
};

// Transformed tiles: a (tiles, channels) matrix for each of the 36 positions.
struct Planes {
  struct alignas(64) Line {
    float values[16];
  };
  long stride;  // padded, or all planes would share their cache sets
  std::vector<Line> lines;

  explicit Planes(long channels) : stride(kTiles * channels + 16), lines(kPlanes * stride / 16) {}
  float* operator[](long plane) { return lines.data()->values + plane * stride; }
};

template <auto& kMatrix, int kSide>
void to_planes(const Images& images, long first, long count, Planes& planes) {
  for (long t = 0; t < count; ++t) {
    float* pixels[kSide * kSide];
    images.tile<kSide>(first + t, pixels);
    for (long c = 0; c < images.channels; c += kLanes) {
      Vec line[kSide], half[6 * kSide];
      for (int i = 0; i < kSide; ++i) {
#pragma GCC unroll 6
        for (int j = 0; j < kSide; ++j) {
          line[j] = pixels[i * kSide + j] ? at(pixels[i * kSide + j] + c) : Vec{};
        }
        transform<kMatrix, kSide, kSide == 4>(line, 1, half + 6 * i, 1);
      }
      for (int j = 0; j < 6; ++j) {
        Vec* column = &at(planes[j] + t * images.channels + c);
        transform<kMatrix, kSide, kSide == 4>(half + j, 6, column, 6 * planes.stride / kLanes);
      }
    }
  }
}

// Input tiles overlap, so their gradients add.
template <auto& kMatrix, int kSide>
void from_planes(Planes& planes, long first, long count, const Images& images) {
  for (long t = 0; t < count; ++t) {
    float* pixels[kSide * kSide];
    images.tile<kSide>(first + t, pixels);
    for (long c = 0; c < images.channels; c += kLanes) {
      Vec line[kSide], half[6 * kSide];
      for (int j = 0; j < 6; ++j) {
        const Vec* column = &at(planes[j] + t * images.channels + c);
        transform<kMatrix, kSide, kSide == 6>(column, 6 * planes.stride / kLanes, half + j, 6);
      }
      for (int i = 0; i < kSide; ++i) {
        transform<kMatrix, kSide, kSide == 6>(half + 6 * i, 1, line, 1);
#pragma GCC unroll 6
        for (int j = 0; j < kSide; ++j) {
          if (float* pixel = pixels[i * kSide + j]) {
            at(pixel + c) = kSide == 6 ? at(pixel + c) + line[j] : line[j];
          }
        }
      }
    }
  }
}

// Calls visit(offsets of the pixels, offset of the output, channel) for each pooling window.
template <int kPool, class Visit>
void each_window(const Images& y, long image, Visit visit) {
  const long down = y.height / kPool, across = y.width / kPool;
  for (long i = 0; i < down; ++i) {
    for (long j = 0; j < across; ++j) {
      const long corner = y.pixel(image, i * kPool, j * kPool) - y.data;
      long window[kPool * kPool];
      for (int k = 0; k < kPool * kPool; ++k) {
        window[k] = corner + (k / kPool * y.width + k % kPool) * y.channels;
      }
      for (long c = 0; c < y.channels; c += kLanes) {
        visit(window, ((image * down + i) * across + j) * y.channels + c, c);
      }
    }
  }
}

template <int kPool>
void activate(const Images& y, const float* scale, const float* shift, float* out, float* chosen) {
  for (long image = 0; image < y.count; ++image) {
    each_window<kPool>(y, image, [&](const long* window, long place, long c) {
      Vec best = at(y.data + window[0] + c);
      for (int k = 1; k < kPool * kPool; ++k) {
        const Vec next = at(y.data + window[k] + c);
        best = (next - best) * at(scale + c) > 0 ? next : best;
      }
      const Vec normalised = best * at(scale + c) + at(shift + c);
      at(out + place) = normalised < 0 ? Vec{} : normalised;
      if (kPool > 1) at(chosen + place) = best;
    });
  }
}

template <int kPool>
void activation_gradient(const Images& y, const float* factors, const float* out,
                         const float* chosen, const float* grad, float* result) {
  const long channels = y.channels, size = y.height * y.width * channels;
  const float *scale = factors, *slope = factors + channels, *offset = factors + 2 * channels;
  for (long image = 0; image < y.count; ++image) {
    for (long p = image * size; p < (image + 1) * size; p += channels) {
      for (long c = 0; c < channels; c += kLanes) {
        at(result + p + c) = at(y.data + p + c) * at(slope + c) + at(offset + c);
      }
    }
    each_window<kPool>(y, image, [&](const long* window, long place, long c) {
      Vec left = at(out + place) > 0 ? at(grad + place) * at(scale + c) : Vec{};
      for (int k = 0; k < kPool * kPool; ++k) {
        const Vec share = at(y.data + window[k] + c) == at(chosen + place) ? left : Vec{};
        at(result + window[k] + c) += share;
        left -= share;
      }
    });
  }
}

// Each image's pixels as rows of their 3 x 3 neighbourhoods.
template <class Visit>
void each_patch_matrix(const Images& x, Visit visit) {
  const long line = (x.width + 2) * x.channels, span = 3 * x.channels;
  std::vector<float> padded((x.height + 2) * line + 16), rows(x.height * x.width * 3 * span + 16);
  for (long image = 0; image < x.count; ++image) {
    for (long i = 0; i < x.height; ++i) {
      std::copy_n(x.pixel(image, i, 0), x.width * x.channels, &padded[(i + 1) * line + x.channels]);
    }
    float* to = rows.data();
    for (long i = 0; i < x.height; ++i) {
      for (long j = 0; j < x.width; ++j) {
        for (long k = 0; k < 3; ++k, to += span) {
          const float* from = &padded[(i + k) * line + j * x.channels];
          for (long c = 0; c < span; c += kLanes) at(to + c) = at(from + c);
        }
      }
    }
    visit(image, rows.data());
  }
}

}  // namespace

extern "C" {

// The filters are (36, in, out).
void winograd(const Images& x, const float* filters, const Images& y) {
  Planes in(x.channels), out(y.channels);
  for (long first = 0; first < x.tiles(); first += kTiles) {
    const long count = std::min(kTiles, x.tiles() - first);
    to_planes<kInput, 6>(x, first, count, in);
    for (long p = 0; p < kPlanes; ++p) {
      const float* filter = filters + p * x.channels * y.channels;
      multiply({in[p], x.channels, 1}, filter, out[p], count, x.channels, y.channels, false);
    }
    from_planes<kOutput, 4>(out, first, count, y);
  }
}

// The filters are (36, out, in). Both gradients start at zero.
void winograd_gradients(const Images& x, const float* filters, const Images& y_grad,
                        const Images& x_grad, float* filter_grads) {
  const long ins = x.channels, outs = y_grad.channels;
  Planes in(ins), out(outs);
  for (long first = 0; first < x.tiles(); first += kTiles) {
    const long count = std::min(kTiles, x.tiles() - first);
    to_planes<kInput, 6>(x, first, count, in);
    to_planes<kOutput, 4>(y_grad, first, count, out);
    for (long p = 0; p < kPlanes; ++p) {
      multiply({in[p], 1, ins}, out[p], filter_grads + p * ins * outs, ins, count, outs, true);
      multiply({out[p], outs, 1}, filters + p * ins * outs, in[p], count, outs, ins, false);
    }
    from_planes<kInput, 6>(in, first, count, x_grad);
  }
}

// For a first layer, whose few channels cannot fill a vector. The filters are (9 * in, out).
void direct(const Images& x, const float* filters, const Images& y) {
  const long depth = 9 * x.channels, pixels = x.height * x.width;
  each_patch_matrix(x, [&](long image, const float* rows) {
    multiply({rows, depth, 1}, filters, y.pixel(image, 0, 0), pixels, depth, y.channels, false);
  });
}

void direct_gradient(const Images& x, const Images& y_grad, float* filter_grads) {
  const long depth = 9 * x.channels, pixels = x.height * x.width;
  each_patch_matrix(x, [&](long image, const float* rows) {
    const float* grad = y_grad.pixel(image, 0, 0);
    multiply({rows, 1, depth}, grad, filter_grads, depth, pixels, y_grad.channels, true);
  });
}

// Each image's sums, for every channel, of w and of w * y, where w is `grad` wherever `out` is
// positive. Without `grad`, the sums of y and of its square.
void channel_sums(const Images& y, const float* out, const float* grad, float* sums) {
  const long channels = y.channels, size = y.height * y.width * channels;
  for (long image = 0; image < y.count; ++image) {
    for (long c = 0; c < channels; c += 2 * kLanes) {
      Vec first[2] = {}, second[2] = {};
      for (long p = image * size + c; p < (image + 1) * size; p += channels) {
        for (int k = 0; k < 2; ++k) {
          const long place = p + k * kLanes;
          const Vec value = at(y.data + place);
          const Vec weight = !grad ? value : at(out + place) > 0 ? at(grad + place) : Vec{};
          first[k] += weight;
          second[k] += weight * value;
        }
      }
      std::memcpy(sums + 2 * image * channels + c, first, sizeof first);
      std::memcpy(sums + (2 * image + 1) * channels + c, second, sizeof second);
    }
  }
}

// relu(max_pool(y * scale + shift)). `chosen` gets the values of y that won their windows.
void normalise(const Images& y, const float* scale, const float* shift, float* out, float* chosen) {
  (chosen == y.data ? activate<1> : activate<2>)(y, scale, shift, out, chosen);
}

// The gradient is scale * (grad, sent back to the chosen pixel) + slope * y + offset.
void normalise_gradient(const Images& y, const float* factors, const float* out,
                        const float* chosen, const float* grad, float* result) {
  (chosen == y.data ? activation_gradient<1> : activation_gradient<2>)(y, factors, out, chosen,
                                                                       grad, result);
}
}

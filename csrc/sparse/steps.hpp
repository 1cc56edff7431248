// What the sparse kernels are given. Plain data only: code compiled for one instruction set must
// share no inline function with the rest.
#pragma once

#include "rules/segment.hpp"

namespace softleap::sparse {

// In the order of `CURVES` in compression/native.py.
enum class Curve { kClamp, kLeaky, kElu, kGelu, kGeluTanh, kSilu, kTanh, kSigmoid, kHardswish };

struct Activation {
  Curve curve;
  float low, high;  // a clamp's bounds; `low` is also a leaky ReLU's slope and an ELU's alpha
};

// A window along one dimension of an image.
struct Axis {
  int size, stride, dilation, before, after;
};

// Where an image lies in the workspace. A pixel is `group` floats, one for each example of a tile.
// Rows have zeros between them, above and below, so a convolution's tap is a mere offset.
struct Planes {
  int channels, height, width;
  int pitch;  // pixels from one row to the next
  int rim;    // rows of zeros above, and below
  i64 plane;  // floats from one channel to the next
  i64 start;  // of the first channel's first pixel
};

struct Term {
  int offset;  // in floats, from where the first channel has the output's pixel
  float weight;
};

struct Row {
  int channel, begin, end;  // its terms
  float bias;
};

// Some rows of a product at a few vectors of places, which stay in registers:
//   out[channel][t] = activation(bias + sum of weight * in[offset + t] + residual[channel][t])
struct Sweep {
  const Row* rows;
  int count;
  const Term* terms;
  const float* in;
  float* out;
  const float* residual;                    // or null
  i64 in_pitch, out_pitch, residual_pitch;  // floats to a second line of places
  i64 out_plane, residual_plane;
  const float* mask;     // clears the places between an image's rows; or null
  float* partial;        // sums between one panel of columns and the next
  const float* next_in;  // if not null, fetch the next sweep's input and output from memory
  i64 in_plane;
  int in_channels;
  bool first, last;  // panel
  bool pool;         // keep the largest of each 2 x 2 places
  Activation activation;
};

constexpr int kRounds = 4;  // in a turn: a word has a byte of choices for each

// Rows in the lanes, a vector's worth to a bundle.
struct Bundles {
  const int* turns;      // where each bundle's begin
  const float* bias;     // for each row
  const int* choices;    // for each turn and lane: places in the windows
  const int* windows;    // for each round: an offset in the input
  const float* weights;  // for each round and lane
};

// One channel of a resampling, whose windows start `down` and `right` of the usual place.
struct Move {
  int from, to, down, right;
};

// Pools; or, with a window of one pixel, copies every so many pixels.
struct Resampling {
  Planes in, out;
  Axis y, x;
  bool largest;  // or else the sum
  float scale;
  int group;
};

// Features [begin, end) of some examples, to or from the lanes of `planes + places[feature]`.
struct Transfer {
  const int* places;
  i64 features, begin, end;
  int examples, group;
};

constexpr int kMostVectors = 16;  // in one line of a sweep

struct Kernels {
  int lanes, window;
  int line, pair;  // the most vectors in a sweep of one line, and in each line of two
  void (*sweep[2][kMostVectors])(const Sweep&);  // by lines - 1 and vectors - 1
  void (*sweep_scalars)(const Sweep&);
  void (*sweep_bundles)(const Sweep&, const Bundles&);
  void (*resample)(const Resampling&, const Move*, int count, float* workspace);
  // These two are false if a value is not finite, or so large that a sum might not be.
  bool (*is_moderate)(const float*, i64 count);
  bool (*into_lanes)(const Transfer&, const float* examples, float* planes);
  void (*out_of_lanes)(const Transfer&, const float* planes, float* examples);
};

}  // namespace softleap::sparse

// One row of a kernel's table: flat buffers of equal length. No standard headers, for NVRTC.
#pragma once

namespace softleap {

using i64 = long long;
using u64 = unsigned long long;
using u32 = unsigned int;
using u16 = unsigned short;

constexpr int kMaxOperands = 6;
constexpr int kMaxSums = 4;

enum class Format : unsigned char { kAbsent, kFloat32, kFloat64, kBFloat16, kFloat16 };

struct Segment {
  void* data[kMaxOperands];
  Format format[kMaxOperands];
  bool is_double;  // some operand is float64, so the arithmetic is too
  i64 size;
  const double* settings;
  u64 step;
  u64 noise_key;     // from the seed, rule, chain and parameter
  u64 rounding_key;  // from the parameter and step alone: rounding never depends on a seed
};

}  // namespace softleap

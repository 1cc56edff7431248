// A rule, compiled for one instruction set.
#pragma once

#include "rules/segment.hpp"

namespace softleap {

struct Kernel {
  const char* name;           // null at the end of a list
  const char* setting_names;  // separated by commas
  int operands, settings, sums;
  unsigned written, optional;  // one bit per operand
  // Applies the rule to elements [begin, end), and adds their terms to `sums`.
  void (*run)(const Segment& segment, i64 begin, i64 end, double* sums);
};

constexpr int bytes_of(Format format) {
  return format == Format::kFloat64 ? 8 : format == Format::kFloat32 ? 4 : 2;
}

}  // namespace softleap

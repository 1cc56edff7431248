// Turns columns of tensors into a checked table of segments. It writes to none of them.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "cpu/kernel.hpp"
#include "table/row.hpp"

namespace softleap {

struct Request {
  pybind11::sequence columns;  // a list per operand, with a tensor or None per row
  pybind11::buffer settings;   // float64: one set for all, or one per row and chain
  int chains;                  // above 1, the length of every tensor's first dimension
  int user_operands;           // the operands after these are an optimizer's own state
  u64 seed;
  pybind11::object steps;  // an int, or per row an int or a CPU float64 tensor that counts steps
  pybind11::object keys;   // None, or per row the int that names its parameter
};

// The device on which a table's tensors must all be.
enum class Home { kCpu, kFirstTensor };

class Table {
 public:
  Table(int rule, const Request& request, Home home = Home::kCpu);

  // The rows that a kernel cannot take as they are; or [-1] if the only fault is that rows
  // share memory. The table may run only if this is empty.
  const std::vector<i64>& declined() const { return declined_; }

  const Kernel& kernel() const { return kernel_; }
  const std::vector<Segment>& segments() const { return segments_; }

  // The memory of a contiguous float64 tensor on the table's device, with the rule's sums for
  // each of `count` things. Null if the rule has none.
  double* sums_in(pybind11::handle tensor, i64 count) const;

  // A counted row runs at the step after its counter's value. This stores that step.
  void advance_counters() const;

 private:
  bool add_row(i64 row, PyObject* const* tensors, const Segment& common, u64 stream, u64 key);
  void adopt_device(PyObject* const* tensors, i64 count);
  void decline_overlaps();
  bool read_step(PyObject* step, u64& value);

  const Kernel& kernel_;
  const int chains_, user_operands_;
  int device_type_ = kCpuDevice, device_index_ = 0;
  pybind11::buffer_info settings_;
  i64 settings_stride_;
  std::vector<Segment> segments_;
  std::vector<Span> spans_;
  std::vector<double*> counters_;
  std::vector<i64> declined_;
};

}  // namespace softleap

#include "table/table.hpp"

#include <algorithm>

#include "cpu/dispatch.hpp"
#include "table/keys.hpp"

namespace py = pybind11;

namespace softleap {
namespace {

PyObject* const* items_of(py::handle list, i64 rows) {
  if (!PyList_Check(list.ptr()) || PyList_GET_SIZE(list.ptr()) != rows) {
    throw py::value_error("every column must be a list with one entry per row");
  }
  return PySequence_Fast_ITEMS(list.ptr());
}

}  // namespace

Table::Table(int rule, const Request& request, Home home)
    : kernel_(kernel_at(rule)),
      chains_(request.chains),
      user_operands_(request.user_operands),
      settings_(request.settings.request()) {
  if (static_cast<int>(request.columns.size()) != kernel_.operands || chains_ < 1) {
    throw py::value_error("a rule takes one column per operand and at least one chain");
  }
  const i64 rows = static_cast<i64>(py::len(request.columns[0]));
  PyObject* const* columns[kMaxOperands];
  for (int k = 0; k < kernel_.operands; ++k) columns[k] = items_of(request.columns[k], rows);
  const auto steps = PyList_Check(request.steps.ptr()) ? items_of(request.steps, rows) : nullptr;
  const auto keys = request.keys.is_none() ? nullptr : items_of(request.keys, rows);
  if (home == Home::kFirstTensor) adopt_device(columns[0], rows);

  settings_stride_ = settings_.size == kernel_.settings ? 0 : kernel_.settings;
  if (settings_.format != "d" || !PyBuffer_IsContiguous(settings_.view(), 'C') ||
      (settings_stride_ != 0 && settings_.size != rows * chains_ * kernel_.settings)) {
    throw py::value_error("settings must be contiguous float64: one set, or one per row and chain");
  }

  segments_.reserve(rows * chains_);
  spans_.reserve(rows * chains_ * kernel_.operands);
  counters_.reserve(steps ? rows : 0);
  // A plain number in an optimizer's state would never advance.
  const bool needs_counters = steps != nullptr && user_operands_ <= kMaxOperands;
  const u64 stream = stream_of(request.seed, kernel_.name);
  for (i64 row = 0; row < rows; ++row) {
    PyObject* tensors[kMaxOperands];
    for (int k = 0; k < kernel_.operands; ++k) tensors[k] = columns[k][row];
    Segment common{};
    common.settings = static_cast<const double*>(settings_.ptr) + row * chains_ * settings_stride_;
    const u64 key = keys ? py::cast<u64>(keys[row]) : static_cast<u64>(row);
    if ((needs_counters && PyLong_Check(steps[row])) ||
        !read_step(steps ? steps[row] : request.steps.ptr(), common.step) ||
        !add_row(row, tensors, common, stream, key)) {
      declined_.push_back(row);
    }
  }
  decline_overlaps();
}

void Table::adopt_device(PyObject* const* tensors, i64 count) {
  TensorView view;
  if (std::any_of(tensors, tensors + count, [&](PyObject* t) { return read_tensor(t, view); })) {
    device_type_ = view.device_type;
    device_index_ = view.device_index;
  }
}

void Table::decline_overlaps() {
  Span* const end = spans_.data() + spans_.size();
  if (!overlap(spans_.data(), end)) return;
  std::sort(spans_.data(), end, [](const Span& a, const Span& b) { return a.row < b.row; });
  for (Span *first = spans_.data(), *last = first; first != end; first = last) {
    while (last != end && last->row == first->row) ++last;
    if (overlap(first, last)) declined_.push_back(first->row);
  }
  if (declined_.empty()) declined_.push_back(-1);
}

bool Table::read_step(PyObject* step, u64& value) {
  if (PyLong_Check(step)) {
    value = py::cast<u64>(step);
    return true;
  }
  TensorView view;
  if (!read_tensor(step, view, Origin::kOwnState) || view.device_type != kCpuDevice ||
      view.ndim != 0 || view.format() != Format::kFloat64) {
    return false;
  }
  double* counter = reinterpret_cast<double*>(view.data);
  if (!(*counter >= 0 && *counter < 0x1p53)) return false;
  counters_.push_back(counter);
  value = static_cast<u64>(*counter) + 1;
  return true;
}

bool Table::add_row(i64 row, PyObject* const* tensors, const Segment& common, u64 stream, u64 key) {
  const int from = chains_ > 1 ? 1 : 0;
  Segment segment = common;
  TensorView views[kMaxOperands];
  for (int k = 0; k < kernel_.operands; ++k) {
    if (tensors[k] == Py_None && (kernel_.optional >> k & 1)) continue;
    TensorView& view = views[k];
    const Origin origin = k < user_operands_ ? Origin::kUser : Origin::kOwnState;
    if (!read_tensor(tensors[k], view, origin) || view.device_type != device_type_ ||
        view.device_index != device_index_) {
      return false;
    }
    if (k == 0 && from == 1 && (view.ndim == 0 || view.shape[0] != chains_)) return false;
    if (!add_operand(views, k, from, segment)) return false;
  }

  for (int chain = 0; chain < chains_; ++chain) {
    for (int k = 0; k < kernel_.operands; ++k) {
      if (segment.format[k] == Format::kAbsent || segment.size == 0) continue;
      const int width = bytes_of(segment.format[k]);
      segment.data[k] = views[k].data + (from == 1 ? chain * views[k].strides[0] * width : 0);
      const auto begin = reinterpret_cast<std::uintptr_t>(segment.data[k]);
      spans_.push_back({begin, begin + segment.size * width, row, (kernel_.written >> k & 1) != 0});
    }
    set_keys(segment, stream, chain, key);
    segments_.push_back(segment);
    segment.settings += settings_stride_;
  }
  return true;
}

double* Table::sums_in(py::handle tensor, i64 count) const {
  if (kernel_.sums == 0) return nullptr;
  TensorView view;
  if (!read_tensor(tensor.ptr(), view) || view.device_type != device_type_ ||
      view.device_index != device_index_ || view.format() != Format::kFloat64 ||
      view.contiguous_size() != count * kernel_.sums) {
    throw py::value_error(
        "sums must be a contiguous float64 tensor of (rows, chains, sums) on the tensors' device");
  }
  return reinterpret_cast<double*>(view.data);
}

void Table::advance_counters() const {
  for (double* counter : counters_) *counter += 1;
}

}  // namespace softleap

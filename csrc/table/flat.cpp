#include "table/flat.hpp"

#include <pybind11/numpy.h>

#include "table/row.hpp"

namespace py = pybind11;

namespace softleap {
namespace {

constexpr int kMostDimensions = 8;  // an array with more goes through Python

bool read_array(const py::array& array, bool written, TensorView& view, std::int64_t* strides) {
  static_assert(sizeof(py::ssize_t) == sizeof(std::int64_t));
  const bool is_float = py::array_t<float, py::array::c_style>::check_(array);
  if (!is_float && !py::array_t<double, py::array::c_style>::check_(array)) return false;
  const int width = is_float ? 4 : 8;
  view.data = static_cast<char*>(const_cast<void*>(array.data()));
  view.ndim = static_cast<int>(array.ndim());
  view.type_code = TensorView::kFloat;
  view.type_bits = 8 * width;
  view.shape = reinterpret_cast<const std::int64_t*>(array.shape());
  view.strides = strides;
  if (view.ndim > kMostDimensions) return false;
  for (int d = 0; d < view.ndim; ++d) strides[d] = array.strides(d) / width;
  return (!written || array.writeable()) &&
         reinterpret_cast<std::uintptr_t>(view.data) % width == 0;
}

// The public kernels promise less than a table takes: contiguous float32 or float64.
bool read_buffer(py::handle object, bool written, TensorView& view, std::int64_t* strides) {
  if (py::isinstance<py::array>(object)) {
    return read_array(py::reinterpret_borrow<py::array>(object), written, view, strides);
  }
  return read_tensor(object.ptr(), view) && view.device_type == kCpuDevice &&
         bytes_of(view.format()) >= 4 && view.contiguous_size() >= 0;
}

}  // namespace

bool read_flat_row(const Kernel& kernel, const py::tuple& buffers, Segment& segment) {
  if (static_cast<int>(buffers.size()) != kernel.operands) return false;
  TensorView views[kMaxOperands];
  std::int64_t strides[kMaxOperands][kMostDimensions];
  Span spans[kMaxOperands], *end = spans;
  for (int k = 0; k < kernel.operands; ++k) {
    const py::handle object = PyTuple_GET_ITEM(buffers.ptr(), k);
    const bool written = kernel.written >> k & 1;
    if (object.is_none() && (kernel.optional >> k & 1)) continue;
    if (!read_buffer(object, written, views[k], strides[k]) || !add_operand(views, k, 0, segment) ||
        segment.format[k] != segment.format[0]) {
      return false;
    }
    segment.data[k] = views[k].data;
    const auto begin = reinterpret_cast<std::uintptr_t>(views[k].data);
    *end++ = {begin, begin + segment.size * bytes_of(segment.format[k]), 0, written};
  }
  return !overlap(spans, end);
}

}  // namespace softleap

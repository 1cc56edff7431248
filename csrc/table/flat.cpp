#include "table/flat.hpp"

#include <pybind11/numpy.h>

#include <algorithm>

#include "table/tensor.hpp"

namespace py = pybind11;

namespace softleap {
namespace {

struct Buffer {
  char* data;
  Format format;
  const std::int64_t *shape, *shape_end;
};

bool read_array(const py::array& array, bool written, Buffer& buffer) {
  static_assert(sizeof(py::ssize_t) == sizeof(std::int64_t));
  const bool is_float = py::array_t<float, py::array::c_style>::check_(array);
  if (!is_float && !py::array_t<double, py::array::c_style>::check_(array)) return false;
  const auto* shape = reinterpret_cast<const std::int64_t*>(array.shape());
  buffer = {static_cast<char*>(const_cast<void*>(array.data())),
            is_float ? Format::kFloat32 : Format::kFloat64, shape, shape + array.ndim()};
  return (!written || array.writeable()) &&
         reinterpret_cast<std::uintptr_t>(buffer.data) % bytes_of(buffer.format) == 0;
}

bool read_buffer(py::handle object, bool written, Buffer& buffer) {
  if (py::isinstance<py::array>(object)) {
    return read_array(py::reinterpret_borrow<py::array>(object), written, buffer);
  }
  TensorView view;
  if (!read_tensor(object.ptr(), view) || view.device_type != kCpuDevice) return false;
  buffer = {view.data, view.format(), view.shape, view.shape + view.ndim};
  return bytes_of(buffer.format) >= 4 && view.contiguous_size() >= 0;
}

}  // namespace

bool read_flat_row(const Kernel& kernel, const py::tuple& buffers, Segment& segment) {
  if (static_cast<int>(buffers.size()) != kernel.operands) return false;
  Buffer first{};
  for (int k = 0; k < kernel.operands; ++k) {
    const py::handle object = PyTuple_GET_ITEM(buffers.ptr(), k);
    if (object.is_none() && (kernel.optional >> k & 1)) continue;
    Buffer buffer;
    if (!read_buffer(object, kernel.written >> k & 1, buffer)) return false;
    if (k == 0) {
      first = buffer;
      segment.size = 1;
      std::for_each(first.shape, first.shape_end, [&](i64 side) { segment.size *= side; });
    }
    if (buffer.format != first.format ||
        !std::equal(first.shape, first.shape_end, buffer.shape, buffer.shape_end)) {
      return false;
    }
    const auto bytes = static_cast<std::uintptr_t>(segment.size * bytes_of(first.format));
    for (int j = 0; j < k; ++j) {
      const auto a = reinterpret_cast<std::uintptr_t>(segment.data[j]);
      const auto b = reinterpret_cast<std::uintptr_t>(buffer.data);
      const bool either_written = (kernel.written >> j | kernel.written >> k) & 1;
      if (a != 0 && either_written && a < b + bytes && b < a + bytes) return false;
    }
    segment.data[k] = buffer.data;
    segment.format[k] = buffer.format;
  }
  segment.is_double = first.format == Format::kFloat64;
  return true;
}

}  // namespace softleap

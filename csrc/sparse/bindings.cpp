#include "sparse/bindings.hpp"

#include <pybind11/stl.h>

#include <array>

#include "sparse/network.hpp"
#include "table/tensor.hpp"

namespace py = pybind11;

namespace softleap::sparse {
namespace {

template <class T>
std::vector<T> copy_of(const py::handle& array) {
  const py::buffer_info buffer = array.cast<py::buffer>().request();
  if (!buffer.item_type_is_equivalent_to<T>() || buffer.ndim != 1 ||
      (buffer.size > 1 && buffer.strides[0] != sizeof(T))) {
    throw std::invalid_argument("a sparse layer has an array of the wrong type or layout");
  }
  const T* values = static_cast<const T*>(buffer.ptr);
  return {values, values + buffer.size};
}

Axis axis_of(const py::handle& fields) {
  const auto [size, stride, dilation, before, after] = fields.cast<std::array<int, 5>>();
  return {size, stride, dilation, before, after};
}

Network network_of(const py::sequence& descriptions) {
  std::vector<Layer> layers;
  for (const py::object given : descriptions) {
    const auto integer = [&](const char* name) { return given.attr(name).cast<int>(); };
    const auto [curve, low, high] = given.attr("activation").cast<std::tuple<int, float, float>>();
    layers.push_back({static_cast<Kind>(integer("kind")), integer("input"), integer("residual"),
                      axis_of(given.attr("y")), axis_of(given.attr("x")),
                      Activation{static_cast<Curve>(curve), low, high}, integer("groups"),
                      given.attr("columns").cast<i64>(), copy_of<i64>(given.attr("positions")),
                      copy_of<float>(given.attr("weights")), copy_of<float>(given.attr("bias"))});
  }
  return Network(std::move(layers));
}

// Null unless the tensor is so many float32 values in a row, on the CPU.
float* floats_of(py::handle tensor, i64 examples, Shape shape, Origin origin) {
  TensorView view;
  if (!read_tensor(tensor.ptr(), view, origin) || view.device_type != kCpuDevice ||
      view.format() != Format::kFloat32) {
    return nullptr;
  }
  const i64 size = view.contiguous_size();
  const bool fits = size % shape.size() == 0 && size / shape.size() == examples;
  return fits ? reinterpret_cast<float*>(view.data) : nullptr;
}

bool run(const Schedule& schedule, py::handle input, py::handle output, int threads) {
  const float* in = floats_of(input, schedule.examples, schedule.input, Origin::kUser);
  float* out = floats_of(output, schedule.examples, schedule.output, Origin::kOwnState);
  if (in == nullptr || out == nullptr) return false;
  const py::gil_scoped_release unlocked;
  return schedule.run(in, out, threads);
}

}  // namespace

void bind(py::module_& module) {
  py::class_<Schedule>(module, "SparseSchedule")
      .def_readonly("gain", &Schedule::gain)
      .def_property_readonly("output",
                             [](const Schedule& s) {
                               return py::make_tuple(s.output.channels, s.output.height,
                                                     s.output.width);
                             })
      .def_property_readonly("group",
                             [](const Schedule& s) { return s.stretches.front().plan->group; })
      .def("run", run);
  py::class_<Network>(module, "SparseNetwork")
      .def(py::init(&network_of))
      .def("schedule", [](Network& network, i64 examples, i64 channels, i64 height, i64 width,
                          int threads, int group) {
        const auto narrow = [](i64 size) { return size >> 31 ? 0 : static_cast<int>(size); };
        return network.schedule(examples, {narrow(channels), narrow(height), narrow(width)},
                                threads, group);
      });
}

}  // namespace softleap::sparse

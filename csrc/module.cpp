// Python bindings. softleap.kernels is their only caller.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "cpu/dispatch.hpp"
#include "cpu/driver.hpp"
#include "table/table.hpp"

namespace py = pybind11;
using namespace softleap;

namespace {

double* sums_pointer(const Table& table, py::handle sums) {
  if (table.kernel().sums == 0) return nullptr;
  TensorView view;
  bool valid = read_tensor(sums.ptr(), view) && view.device_type == kCpuDevice &&
               view.format() == Format::kFloat64;
  i64 size = 1;
  for (int d = valid ? view.ndim - 1 : -1; d >= 0; size *= view.shape[d--]) {
    valid &= view.shape[d] <= 1 || view.strides[d] == size;
  }
  if (!valid || size != static_cast<i64>(table.segments().size()) * table.kernel().sums) {
    throw py::value_error("sums must be a contiguous float64 tensor of (rows, chains, sums)");
  }
  return reinterpret_cast<double*>(view.data);
}

std::vector<i64> run(int rule, py::sequence columns, py::buffer settings, int chains,
                     int user_operands, u64 seed, py::object steps, py::object keys,
                     py::handle sums, int threads) {
  const Table table(rule, {columns, settings, chains, user_operands, seed, steps, keys});
  if (table.declined().empty()) {
    double* out = sums_pointer(table, sums);
    table.advance_counters();
    const py::gil_scoped_release unlocked;
    run_table(table.kernel(), table.segments(), threads, out);
  }
  return table.declined();
}

py::list signatures() {
  py::list all;
  for (const Kernel* k = kernels(); k->name != nullptr; ++k) {
    all.append(py::make_tuple(k->name, k->operands, k->settings, k->sums, k->written, k->optional));
  }
  return all;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  connect_to_torch();
  module.def("run", run);
  module.def("signatures", signatures);
  module.def("available_isas", available_isas);
  module.def("select_isa", select_isa);
  module.def("selected_isa", selected_isa);
  module.def("openmp_version", openmp_version);
}

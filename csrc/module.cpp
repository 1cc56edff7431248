// Python bindings. softleap.kernels is their only caller.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "cpu/dispatch.hpp"
#include "cpu/driver.hpp"
#include "cuda/plan.hpp"
#include "network/bindings.hpp"
#include "sparse/bindings.hpp"
#include "table/flat.hpp"
#include "table/keys.hpp"
#include "table/table.hpp"

namespace py = pybind11;
using namespace softleap;

namespace {

std::vector<i64> run(int rule, py::sequence columns, py::buffer settings, int chains,
                     int user_operands, u64 seed, py::object steps, py::object keys,
                     py::handle sums, int threads) {
  const Table table(rule, {columns, settings, chains, user_operands, seed, steps, keys});
  if (table.declined().empty()) {
    double* out = table.sums_in(sums, static_cast<i64>(table.segments().size()));
    table.advance_counters();
    const py::gil_scoped_release unlocked;
    run_table(table.kernel(), table.segments(), threads, out);
  }
  return table.declined();
}

// The rule's sums, or None if the buffers need a closer look.
std::optional<std::vector<double>> run_flat(int rule, const py::tuple& buffers,
                                            const std::vector<double>& settings, u64 seed, u64 step,
                                            u64 key, int threads) {
  const Kernel& kernel = kernel_at(rule);
  Segment segment{};
  if (static_cast<int>(settings.size()) != kernel.settings ||
      !read_flat_row(kernel, buffers, segment)) {
    return std::nullopt;
  }
  const double none = 0;  // a rule with no settings still binds a reference to them
  segment.settings = settings.empty() ? &none : settings.data();
  segment.step = step;
  set_keys(segment, stream_of(seed, kernel.name), 0, key);
  std::vector<double> sums(kernel.sums);
  const py::gil_scoped_release unlocked;
  run_table(kernel, {segment}, threads, sums.data());
  return sums;
}

std::vector<i64> check(int rule, py::sequence columns, py::buffer settings, int chains,
                       int user_operands, u64 seed, py::object steps, py::object keys) {
  const Request request{columns, settings, chains, user_operands, seed, steps, keys};
  return Table(rule, request, Home::kFirstTensor).declined();
}

// What `run` is to the CPU, in two halves, between which Python loads the GPU's kernels.
class GpuPlan {
 public:
  GpuPlan(int rule, py::sequence columns, py::buffer settings, int chains, int user_operands,
          u64 seed, py::object steps, py::object keys)
      : table_(rule, {columns, settings, chains, user_operands, seed, steps, keys},
               Home::kFirstTensor) {
    if (table_.declined().empty()) launches_ = plan_launches(rule, table_.segments());
    for (Launch& launch : launches_) addresses_.push_back(launch.arguments.data());
  }

  const std::vector<i64>& declined() const { return table_.declined(); }

  py::list launches() const {
    py::list all;
    for (size_t i = 0; i < launches_.size(); ++i) {
      const Launch& launch = launches_[i];
      const auto argument_list = reinterpret_cast<std::uintptr_t>(&addresses_[i]);
      all.append(py::make_tuple(launch.variant, launch.tiles, launch.entries, argument_list));
    }
    return all;
  }

  // Launches follow each other on one stream, so they can share their scratch.
  int most_tiles() const {
    int most = 0;
    for (const Launch& launch : launches_) most = std::max(most, launch.tiles);
    return most;
  }

  void commit(py::handle sums, py::handle scratch) {
    double* totals = table_.sums_in(sums, static_cast<i64>(table_.segments().size()));
    double* partials = table_.sums_in(scratch, most_tiles());
    for (Launch& launch : launches_) launch.direct_sums(totals, partials);
    table_.advance_counters();
  }

 private:
  Table table_;
  std::vector<Launch> launches_;
  std::vector<void*> addresses_;
};

py::list signatures() {
  py::list all;
  for (const Kernel* k = kernels(); k->name != nullptr; ++k) {
    all.append(
        py::make_tuple(k->name, k->operands, k->setting_names, k->sums, k->written, k->optional));
  }
  return all;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  connect_to_torch();
  sparse::bind(module);
  module.def("run", run);
  module.def("run_flat", run_flat);
  module.def("check", check);
  py::class_<GpuPlan>(module, "GpuPlan")
      .def(py::init<int, py::sequence, py::buffer, int, int, u64, py::object, py::object>())
      .def("declined", &GpuPlan::declined)
      .def("launches", &GpuPlan::launches)
      .def("most_tiles", &GpuPlan::most_tiles)
      .def("commit", &GpuPlan::commit);
  network::bind(module);
  module.attr("GPU_THREADS") = kThreads;
  module.def("signatures", signatures);
  module.def("available_isas", available_isas);
  module.def("select_isa", select_isa);
  module.def("selected_isa", selected_isa);
  module.def("openmp_version", openmp_version);
}

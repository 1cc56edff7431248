// Several chains on one network, for softleap.kernels.network. Arrays are checked here.
#include "network/bindings.hpp"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <deque>
#include <stdexcept>
#include <string>
#include <tuple>

#include "cpu/driver.hpp"
#include "network/trajectory.hpp"

namespace py = pybind11;

namespace softleap::network {

extern const PassTable avx512_passes, avx2_passes, baseline_passes, neon_passes;

const PassTable& selected_passes() {
#if defined(__aarch64__)
  return neon_passes;
#else
  const std::string_view isa = selected_isa();
  return isa == "avx512" ? avx512_passes : isa == "avx2" ? avx2_passes : baseline_passes;
#endif
}

namespace {

// In multiply-adds of one chain's forward passes.
constexpr double kLeastSharedWork = 3e5;     // less does not pay for waking a thread
constexpr double kWorkBetweenSignals = 3e8;  // tens of milliseconds

using LayerTuple = std::tuple<int, int, int, int, int, double, double>;
using Arrays = std::vector<py::array>;

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string(what) + " does not fit the network");
}

template <class T>
const T* read(const py::array& array, i64 size, const char* what) {
  require(py::isinstance<py::array_t<T, py::array::c_style>>(array) && array.size() == size, what);
  return static_cast<const T*>(array.data());
}

template <class T>
T* write(const py::array& array, i64 size, const char* what) {
  require(array.writeable(), what);
  return const_cast<T*>(read<T>(array, size, what));
}

template <class T>
class Chains {
 public:
  // `weights` and `constants` number the tensors, in that order.
  Chains(const std::vector<LayerTuple>& layers, int gates, std::vector<int> gate_of, int likelihood,
         i64 rows, py::array inputs, py::array targets, py::array row_weights, Arrays weights,
         const Arrays& constants)
      : held_{inputs, targets, row_weights}, weights_(std::move(weights)) {
    require(!weights_.empty() && weights_[0].ndim() > 0 && weights_[0].size() > 0, "a weight");
    count_ = static_cast<int>(weights_[0].shape(0));
    model_.sampled = static_cast<int>(weights_.size());
    for (const py::array& weight : weights_) add_tensor(weight.size() / count_);
    for (const py::array& constant : constants) add_tensor(constant.size());
    set_rows(likelihood, rows, inputs, targets, row_weights);
    set_layers(layers, gates, std::move(gate_of));
    for (int chain = 0; chain < count_; ++chain) {
      T* start = chains_.emplace_back(model_, chain).start;
      for (size_t c = 0; c < constants.size(); ++c) {
        const Span& span = model_.tensors[model_.sampled + c];
        std::copy_n(read<T>(constants[c], span.size, "a constant"), span.size, start + span.offset);
      }
    }
  }

  void evaluate(const py::array& term_weights, const py::array& terms, const Arrays& grads,
                int threads) {
    double* found = write<double>(terms, count_ * model_.terms(), "the terms");
    load(term_weights);
    in_parallel(threads, work_, [&](Trajectory<T>& chain, int c) {
      chain.network.evaluate(chain.start, found + c * model_.terms(), Gradient::kWhole, chain.grad);
    });
    scatter(grads, [&](int c) -> T* { return chains_[c].grad; });
  }

  // The diagonal of the loss's Hessian, for the weights of a single layer.
  void curvature(const py::array& term_weights, const py::array& out) {
    require(model_.is_single_layer(), "a curvature");
    const i64 size = model_.tensors[model_.layers[0].weight].size;
    T* found = write<T>(out, count_ * size, "the curvature");
    load(term_weights);
    for (Trajectory<T>& chain : chains_) {
      LinearSwitches<T>& switches = chain.linear_switches();
      switches.start(chain.network, chain.start);
      for (i64 i = 0; i < size; ++i) *found++ = static_cast<T>(switches.curvature(i));
    }
  }

  // Leaves the weights as they are, until `settle`. `terms` and `sums` are before and after.
  void propose(const py::array& term_weights, const Arrays& inv_mass,
               const std::optional<py::array>& root, const py::array& priors,
               const py::array& thresholds, const py::array& step_size, u64 seed, u64 attempt,
               i64 visits, i64 steps, double temperature, const py::array& terms,
               const py::array& sums, int threads) {
    require(visits >= 0 && steps > 0, "the number of steps");
    const i64 each = model_.terms(), all = count_ * each, stride = count_ * Trajectory<T>::kSums;
    double* first_terms = write<double>(terms, 2 * all, "the terms");
    double* first_sums = write<double>(sums, 2 * model_.sampled * stride, "the sums");
    load(term_weights);
    gather(inv_mass, [&](int c) -> T* { return chains_[c].inv_mass; });
    tune(root, priors, thresholds, step_size, visits > 0);

    // Work goes in slices, between which a signal's handler may raise.
    const Leap leap{seed, attempt, visits, steps, temperature};
    const Rules rules;
    const double visit_work = model_.is_single_layer() ? 4.0 * model_.rows.count + 500 : work_ / 2;
    for (i64 visited = 0, stepped = 0; stepped < steps;) {
      const auto affordable = [](i64 left, double work) {
        return std::min(left, 1 + static_cast<i64>(kWorkBetweenSignals / work));
      };
      const i64 visiting = affordable(visits - visited, visit_work);
      const i64 stepping = visited + visiting < visits ? 0 : affordable(steps - stepped, work_);
      in_parallel(threads, visiting * visit_work + stepping * work_, [&](auto& chain, int c) {
        double *own_terms = first_terms + c * each, *own_sums = first_sums + c * chain.kSums;
        chain.switch_weights(leap, visited, visited + visiting);
        if (stepping == 0) return;
        if (stepped == 0) chain.begin(rules, leap, own_terms, own_sums, stride);
        chain.integrate(rules, leap, stepped, stepped + stepping, own_terms + all);
        if (stepped + stepping < steps) return;
        chain.finish(rules, leap, own_sums + model_.sampled * stride, stride);
      });
      visited += visiting;
      stepped += stepping;
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    }
  }

  void settle(const std::vector<bool>& accepted) {
    require(static_cast<int>(accepted.size()) == count_, "the decision");
    scatter(weights_,
            [&](int c) -> T* { return accepted[c] ? chains_[c].position : chains_[c].start; });
  }

 private:
  void add_tensor(i64 size) {
    model_.tensors.push_back({model_.size, size});
    model_.size += Buffer<T>::padded(size);
  }

  void set_rows(int likelihood, i64 count, const py::array& inputs, const py::array& targets,
                const py::array& weights) {
    require(inputs.ndim() == 3 && targets.ndim() == 3 && inputs.size() > 0, "the data");
    require(0 <= likelihood && likelihood <= int(Likelihood::kCategorical), "the likelihood");
    Rows<T>& rows = model_.rows;
    rows.likelihood = static_cast<Likelihood>(likelihood);
    rows.count = Buffer<T>::padded(count);
    rows.tile = static_cast<int>(inputs.shape(2));
    rows.features = static_cast<int>(inputs.shape(1));
    rows.outputs = static_cast<int>(targets.shape(1));
    const i64 room = inputs.shape(0) * rows.tile;
    require(rows.tile % Buffer<T>::kLine == 0 && 0 < count && count <= room, "the tile");
    rows.inputs = read<T>(inputs, room * rows.features, "the inputs");
    rows.targets = read<T>(targets, room * rows.outputs, "the targets");
    rows.weights = read<T>(weights, room, "the rows' weights");
    model_.mean_squares.resize(rows.features);
    for (i64 run = 0; run < inputs.shape(0) * rows.features; ++run) {
      const T* values = rows.inputs + run * rows.tile;
      const double sum = std::inner_product(values, values + rows.tile, values, 0.0);
      model_.mean_squares[run % rows.features] += sum / count;
    }
  }

  void set_layers(const std::vector<LayerTuple>& layers, int gates, std::vector<int> gate_of) {
    const auto size_of = [&](int tensor) {
      require(0 <= tensor && tensor < static_cast<int>(model_.tensors.size()), "a tensor's number");
      return model_.tensors[tensor].size;
    };
    int width = model_.rows.features, widest = width;
    for (const auto& [inputs, outputs, weight, bias, function, first, second] : layers) {
      require(inputs == width && outputs > 0 && size_of(weight) == i64{inputs} * outputs,
              "a layer");
      require(bias == -1 || size_of(bias) == outputs, "a bias");
      require(0 <= function && function <= int(Function::kSoftplus), "an activation");
      model_.layers.push_back({inputs, outputs, weight, bias, {Function(function), first, second}});
      work_ += (inputs + 4.0) * outputs * model_.rows.count;
      widest = std::max(widest, width = outputs);
    }
    require(!layers.empty() && width == model_.rows.outputs &&
                model_.layers.back().activation.function == Function::kNone,
            "the last layer");
    require(gates == -1 || static_cast<int>(gate_of.size()) == model_.rows.features, "the gates");
    for (const int gate : gate_of) require(0 <= gate && gate < size_of(gates), "a gate's number");
    model_.gates = gates;
    model_.gate_of = std::move(gate_of);
    model_.counting.resize(widest);
    std::iota(model_.counting.begin(), model_.counting.end(), 0);
  }

  void load(const py::array& term_weights) {
    const double* given = read<double>(term_weights, count_ * model_.terms(), "the terms' weights");
    for (int c = 0; c < count_; ++c) {
      chains_[c].network.term_weights = given + c * model_.terms();
      chains_[c].network.round_kinks(nullptr, 0);  // a signal may have ended a trajectory
    }
    gather(weights_, [&](int c) -> T* { return chains_[c].start; });
  }

  void tune(const std::optional<py::array>& root, const py::array& priors,
            const py::array& thresholds, const py::array& step_size, bool switches) {
    i64 size = 0;
    for (int t = 0; t < model_.sampled; ++t) size += model_.tensors[t].size;
    const T* roots = root ? read<T>(*root, count_ * size * size, "the mass") : nullptr;
    const double* settings = read<double>(priors, model_.sampled * count_ * 3, "the priors");
    const double* zones = read<double>(thresholds, model_.sampled * count_, "the thresholds");
    const double* steps = read<double>(step_size, count_, "the step size");
    for (int c = 0; c < count_; ++c) {
      Trajectory<T>& chain = chains_[c];
      chain.step_size = steps[c];
      chain.set_root(roots ? roots + c * size * size : nullptr);
      if (switches && model_.is_single_layer()) chain.linear_switches();
      for (int t = 0; t < model_.sampled; ++t) {
        const double* own = settings + 3 * (t * count_ + c);
        chain.priors[t] = {own[0], own[1], own[2], zones[t * count_ + c]};
      }
    }
  }

  template <class Flat>
  void gather(const Arrays& arrays, Flat flat) const {
    require(arrays.size() == weights_.size(), "the list of tensors");
    for (int t = 0; t < model_.sampled; ++t) {
      const auto [offset, size] = model_.tensors[t];
      const T* from = read<T>(arrays[t], count_ * size, "a tensor");
      for (int c = 0; c < count_; ++c) std::copy_n(from + c * size, size, flat(c) + offset);
    }
  }

  template <class Flat>
  void scatter(const Arrays& arrays, Flat flat) const {
    require(arrays.size() == weights_.size(), "the list of tensors");
    for (int t = 0; t < model_.sampled; ++t) {
      const auto [offset, size] = model_.tensors[t];
      T* to = write<T>(arrays[t], count_ * size, "a tensor");
      for (int c = 0; c < count_; ++c) std::copy_n(flat(c) + offset, size, to + c * size);
    }
  }

  // A chain belongs to one thread, so results do not depend on their number.
  template <class Body>
  void in_parallel(int threads, double work, Body body) {
    const py::gil_scoped_release unlocked;
    const bool shared = count_ > 1 && work >= kLeastSharedWork;
    run_tasks(count_, shared ? threads : 1, [&](int c) { body(chains_[c], c); });
  }

  Arrays held_, weights_;
  Model<T> model_{};
  int count_ = 0;
  double work_ = 0;
  std::deque<Trajectory<T>> chains_;
};

template <class T>
void bind_chains(py::module_& module, const char* name) {
  py::class_<Chains<T>>(module, name)
      .def(py::init<const std::vector<LayerTuple>&, int, std::vector<int>, int, i64, py::array,
                    py::array, py::array, Arrays, const Arrays&>())
      .def("evaluate", &Chains<T>::evaluate)
      .def("curvature", &Chains<T>::curvature)
      .def("propose", &Chains<T>::propose)
      .def("settle", &Chains<T>::settle);
}

}  // namespace

void bind(py::module_& module) {
  bind_chains<float>(module, "NetworkChains32");
  bind_chains<double>(module, "NetworkChains64");
  module.attr("NETWORK_TILE_BYTES") = kTileBytes;
}

}  // namespace softleap::network

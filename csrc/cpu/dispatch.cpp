#include "cpu/dispatch.hpp"

#include <stdexcept>
#include <xsimd/config/xsimd_cpuid.hpp>

namespace softleap {

extern const Kernel avx512_kernels[], avx2_kernels[], baseline_kernels[], neon_kernels[];
namespace sparse {
extern const Kernels avx512_kernels, avx2_kernels, baseline_kernels, neon_kernels;
}

namespace {

struct Isa {
  const char* name;
  const Kernel* kernels;
  const sparse::Kernels* sparse;
};

std::vector<Isa> detect() {
#if XSIMD_WITH_NEON64
  return {{"neon", neon_kernels, &sparse::neon_kernels}};
#else
  const auto cpu = xsimd::available_architectures();
  std::vector<Isa> found;
  if (cpu.avx512bw && cpu.avx512dq && cpu.avx512cd)
    found.push_back({"avx512", avx512_kernels, &sparse::avx512_kernels});
  if (cpu.fma3_avx2) found.push_back({"avx2", avx2_kernels, &sparse::avx2_kernels});
  found.push_back({"baseline", baseline_kernels, &sparse::baseline_kernels});
  return found;
#endif
}

const std::vector<Isa> available = detect();
Isa selected = available.front();

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : available) names.emplace_back(isa.name);
  return names;
}

void select_isa(const std::string& name) {
  std::string choices;
  for (const Isa& isa : available) {
    if (name == isa.name) {
      selected = isa;
      return;
    }
    choices += std::string(choices.empty() ? "" : ", ") + isa.name;
  }
  throw std::invalid_argument("SOFTLEAP_ISA: this machine runs " + choices + ", not '" + name +
                              "'");
}

const char* selected_isa() { return selected.name; }
const Kernel* kernels() { return selected.kernels; }
const sparse::Kernels& sparse_kernels() { return *selected.sparse; }

const Kernel& kernel_at(int rule) {
  const Kernel* kernel = kernels();
  for (; rule != 0 && kernel->name != nullptr; --rule) ++kernel;
  if (kernel->name == nullptr) throw std::invalid_argument("there is no such rule");
  return *kernel;
}

}  // namespace softleap

// Chooses the instruction set at run time.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernel.hpp"
#include "sparse/steps.hpp"

namespace softleap {

// The sets that this build has and this processor runs, best first.
std::vector<std::string> available_isas();
void select_isa(const std::string& name);
const char* selected_isa();

// The selected set's kernels, in the order of rules/all.hpp.
const Kernel* kernels();
const Kernel& kernel_at(int rule);

const sparse::Kernels& sparse_kernels();

}  // namespace softleap

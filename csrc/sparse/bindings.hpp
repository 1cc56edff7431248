// Python's view of the sparse kernels. softleap.compression.native is its only caller.
#pragma once

#include <pybind11/pybind11.h>

namespace softleap::sparse {

void bind(pybind11::module_& module);

}  // namespace softleap::sparse

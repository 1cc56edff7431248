#pragma once

#include <pybind11/pybind11.h>

namespace softleap::network {

void bind(pybind11::module_& module);

}  // namespace softleap::network

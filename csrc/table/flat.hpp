// The short way for the public kernels: one row of NumPy arrays or CPU tensors.
#pragma once

#include <pybind11/pybind11.h>

#include "cpu/kernel.hpp"

namespace softleap {

// Fills in the segment's buffers. False unless they are C-contiguous, of one shape, all float32
// or all float64, writable where written, and apart: Python then names the fault.
bool read_flat_row(const Kernel& kernel, const pybind11::tuple& buffers, Segment& segment);

}  // namespace softleap

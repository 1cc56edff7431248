// Reads torch tensors without linking to libtorch: the one place where they become pointers.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

#include "rules/segment.hpp"

namespace softleap {

// The layout of DLPack's DLTensor, version 1.
struct TensorView {
  static constexpr int kFloat = 2, kBrainFloat = 4;  // type codes

  char* data;
  std::int32_t device_type, device_index;
  std::int32_t ndim;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* shape;
  const std::int64_t* strides;
  std::uint64_t byte_offset;

  Format format() const;        // kAbsent if no kernel takes it
  i64 contiguous_size() const;  // -1 unless the elements are in C order, without gaps
};

constexpr int kCpuDevice = 1;

// An optimizer's own state is not a view, which spares two calls into torch.
enum class Origin { kUser, kOwnState };

// Imports torch and finds its DLPack exchange table. Call once, before read_tensor.
void connect_to_torch();

// False unless `object` is a plain real tensor whose elements all lie within its storage.
// The view is valid until the tensor next changes.
bool read_tensor(PyObject* object, TensorView& view, Origin origin = Origin::kUser);

}  // namespace softleap

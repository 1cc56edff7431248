#include "table/tensor.hpp"

#include "cpu/kernel.hpp"

namespace py = pybind11;

namespace softleap {
namespace {

// The layout of DLPack's DLPackExchangeAPI, version 1, as far as it is used.
struct ExchangeApi {
  std::uint32_t major, minor;
  const void* unused[4];
  int (*view_of)(void* object, TensorView* out);
};

// References held for the life of the process.
struct Torch {
  const ExchangeApi* api;
  PyObject *tensor_type, *parameter_type;
  PyObject *is_neg, *storage_offset, *untyped_storage, *nbytes;
} torch;

PyObject* keep(py::object object) { return object.release().ptr(); }

py::object call(PyObject* method, PyObject* self) {
  return py::reinterpret_steal<py::object>(PyObject_Vectorcall(method, &self, 1, nullptr));
}

i64 call_for_integer(PyObject* method, PyObject* self) {
  const py::object result = call(method, self);
  return result ? PyLong_AsLongLong(result.ptr()) : -1;
}

// DLPack shows neither a lazy negation nor a storage that was freed or shrunk under the tensor.
bool is_backed(PyObject* object, const TensorView& view) {
  i64 last = 0;
  for (int d = 0; d < view.ndim; ++d) {
    if (view.shape[d] == 0) return true;
    last += (view.shape[d] - 1) * view.strides[d];
  }
  if (view.data == nullptr || call(torch.is_neg, object).ptr() != Py_False) return false;
  const py::object storage = call(torch.untyped_storage, object);
  if (!storage) return false;
  const i64 offset = call_for_integer(torch.storage_offset, object);
  return offset >= 0 && (offset + last + 1) * bytes_of(view.format()) <=
                            call_for_integer(torch.nbytes, storage.ptr());
}

}  // namespace

Format TensorView::format() const {
  constexpr int kFloat = 2, kBrainFloat = 4;
  if (type_code == kBrainFloat) return Format::kBFloat16;
  if (type_code != kFloat) return Format::kAbsent;
  return type_bits == 32 ? Format::kFloat32 : type_bits == 64 ? Format::kFloat64 : Format::kFloat16;
}

void connect_to_torch() {
  const py::module_ module = py::module_::import("torch");
  const py::object tensor = module.attr("Tensor");
  const py::object capsule = py::getattr(tensor, "__dlpack_c_exchange_api__", py::none());
  if (py::isinstance<py::capsule>(capsule)) {
    torch.api = py::reinterpret_borrow<py::capsule>(capsule).get_pointer<ExchangeApi>();
  }
  if (torch.api == nullptr || torch.api->major != 1 || torch.api->view_of == nullptr) {
    throw py::import_error("softleap needs a torch with version 1 of DLPack's C exchange API");
  }
  torch.tensor_type = keep(tensor);
  torch.parameter_type = keep(module.attr("nn").attr("Parameter"));
  torch.is_neg = keep(tensor.attr("is_neg"));
  torch.storage_offset = keep(tensor.attr("storage_offset"));
  torch.untyped_storage = keep(tensor.attr("untyped_storage"));
  torch.nbytes = keep(module.attr("UntypedStorage").attr("nbytes"));
}

bool read_tensor(PyObject* object, TensorView& view) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type != torch.tensor_type && type != torch.parameter_type) return false;
  if (torch.api->view_of(object, &view) != 0 || view.format() == Format::kAbsent ||
      !is_backed(object, view)) {
    // Python looks at a declined tensor again and names the cause; an interrupt must survive.
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
    PyErr_Clear();
    return false;
  }
  view.data += view.byte_offset;
  return reinterpret_cast<std::uintptr_t>(view.data) % bytes_of(view.format()) == 0;
}

}  // namespace softleap

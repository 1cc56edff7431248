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

// A method with no arguments. Calling its C function directly halves the cost.
class Method {
 public:
  void bind(const py::object& type, const char* name) {
    const py::object method = type.attr(name);
    const PyMethodDef* definition =
        Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type)
            ? reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method
            : nullptr;
    if (definition != nullptr && definition->ml_flags == METH_NOARGS) direct_ = definition->ml_meth;
    name_ = name;
  }

  py::object operator()(PyObject* self) const {
    return py::reinterpret_steal<py::object>(direct_ ? direct_(self, nullptr)
                                                     : PyObject_CallMethod(self, name_, nullptr));
  }

  i64 integer(PyObject* self) const {
    const py::object result = (*this)(self);
    return result ? PyLong_AsLongLong(result.ptr()) : -1;
  }

 private:
  PyCFunction direct_ = nullptr;
  const char* name_ = nullptr;
};

// References held for the life of the process.
struct Torch {
  const ExchangeApi* api;
  PyObject *tensor_type, *parameter_type, *storage_type;
  Method is_neg, storage_offset, untyped_storage, nbytes;
} torch;

PyObject* keep(py::object object) { return object.release().ptr(); }

// DLPack shows neither a lazy negation nor a storage that was freed or shrunk under the tensor.
bool is_backed(PyObject* object, const TensorView& view, Origin origin) {
  i64 last = 0;
  for (int d = 0; d < view.ndim; ++d) {
    if (view.shape[d] == 0) return true;
    last += (view.shape[d] - 1) * view.strides[d];
  }
  if (view.data == nullptr) return false;
  if (origin == Origin::kUser) {
    if (torch.is_neg(object).ptr() != Py_False) return false;
    const i64 offset = torch.storage_offset.integer(object);
    if (offset < 0) return false;
    last += offset;
  }
  const py::object storage = torch.untyped_storage(object);
  return storage && reinterpret_cast<PyObject*>(Py_TYPE(storage.ptr())) == torch.storage_type &&
         (last + 1) * bytes_of(view.format()) <= torch.nbytes.integer(storage.ptr());
}

}  // namespace

Format TensorView::format() const {
  if (type_code == kBrainFloat) return Format::kBFloat16;
  if (type_code != kFloat) return Format::kAbsent;
  return type_bits == 32 ? Format::kFloat32 : type_bits == 64 ? Format::kFloat64 : Format::kFloat16;
}

i64 TensorView::contiguous_size() const {
  i64 size = 1;
  for (int d = ndim - 1; d >= 0; size *= shape[d--]) {
    if (shape[d] > 1 && strides[d] != size) return -1;
  }
  return size;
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
  torch.storage_type = keep(module.attr("UntypedStorage"));
  torch.is_neg.bind(tensor, "is_neg");
  torch.storage_offset.bind(tensor, "storage_offset");
  torch.untyped_storage.bind(tensor, "untyped_storage");
  torch.nbytes.bind(module.attr("UntypedStorage"), "nbytes");
}

bool read_tensor(PyObject* object, TensorView& view, Origin origin) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type != torch.tensor_type && type != torch.parameter_type) return false;
  if (torch.api->view_of(object, &view) != 0 || view.format() == Format::kAbsent ||
      !is_backed(object, view, origin)) {
    // Python looks at a declined tensor again and names the cause; an interrupt must survive.
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw py::error_already_set();
    PyErr_Clear();
    return false;
  }
  view.data += view.byte_offset;
  return reinterpret_cast<std::uintptr_t>(view.data) % bytes_of(view.format()) == 0;
}

}  // namespace softleap

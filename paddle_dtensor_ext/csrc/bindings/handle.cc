// The handle that get_tensor returns: it points one DistTensor at another's storage.
#include "bindings/common.h"

namespace dtx {
namespace {

// Returns whether a recorded graph may hold `target`; it then keeps its own version counter, which
// that graph watches. Otherwise it takes the source's, so that a write to either is seen by both.
bool Alias(py::handle target, const DenseTensor& source) {
  DenseTensor& value = Local(target);
  if (&value == &source) return false;
  const bool recorded = TensorOrNull(target)->impl().use_count() > 1;
  DenseTensor replacement;
  replacement = source;
  if (recorded) replacement.ShareInplaceVersionCounterWith(value);
  value = replacement;
  return recorded;
}

// Every tensor object over the target's DistTensor sees the new layout and storage.
void Adopt(py::handle target, py::handle source) {
  const DistTensor& from = Dist(source);
  DistTensor& to = Dist(target);
  if (&to == &from) return;
  to.unsafe_set_dims(from.dims());
  to.unsafe_set_dist_attr(from.dist_attr());
  Alias(target, from.value());
}

class Handle {
 public:
  Handle(py::object tensor, py::object checks, py::object leave_memory)
      : tensor_(std::move(tensor)),
        checks_(std::move(checks)),
        leave_memory_(std::move(leave_memory)) {
    Dist(tensor_);
  }

  const py::object& tensor() const { return tensor_; }

  int64_t Numel() const {
    const DenseTensor& value = Dist(tensor_).value();
    return HasData(value) ? value.numel() : 0;
  }

  void Set(py::handle other) {
    const py::object source = SourceOf("set", other);
    checks_.attr("check_same_layout")(tensor_, source);
    LeaveMemoryFor(source);
    if (Alias(tensor_, Dist(source).value())) TensorOrNull(tensor_)->bump_inplace_version();
    checks_.attr("cancel_initializer")(tensor_);
  }

  void ShareDataWith(py::handle other) {
    const py::object source = SourceOf("_share_data_with", other);
    LeaveMemoryFor(source);
    Adopt(tensor_, source);
    checks_.attr("cancel_initializer")(tensor_);
  }

 private:
  void LeaveMemoryFor(py::handle source) const {
    if (&Dist(source) != &Dist(tensor_)) leave_memory_(tensor_);
  }

  py::object SourceOf(const std::string& method, py::handle other) const {
    if (!py::isinstance<Handle>(other)) {
      Raise("ArgumentTypeError", method + ": the source is a " + Py_TYPE(other.ptr())->tp_name +
                                     ", not a handle. Pass get_tensor(source), or copy values in "
                                     "with set_value.");
    }
    py::object source = other.cast<const Handle&>().tensor_;
    checks_.attr("check_has_data")(source, method);
    return source;
  }

  // The Python object, not its impl: that keeps it alive, and follows it if its impl is replaced.
  py::object tensor_;
  // runtime/tensors.py, so that layouts are compared and put into words in one place.
  py::object checks_;
  // See eager/views.py.
  py::object leave_memory_;
};

}  // namespace

void BindHandle(py::module_& module) {
  py::class_<Handle>(module, "DistTensorHandle", py::module_local())
      .def(py::init<py::object, py::object, py::object>())
      .def_property_readonly("tensor", &Handle::tensor)
      .def("numel", &Handle::Numel, "The number of elements that this rank holds.")
      .def("set", &Handle::Set, py::arg("source"),
           "Alias the source's storage. Shape, dtype, mesh and placements must be equal already.")
      .def("_share_data_with", &Handle::ShareDataWith, py::arg("source"),
           "Alias the source's storage, and adopt its shape, dtype, mesh and placements.");
  module.def("adopt", &Adopt);
  module.def("set_local", [](py::handle target, py::handle local) { Alias(target, Local(local)); });
}

}  // namespace dtx

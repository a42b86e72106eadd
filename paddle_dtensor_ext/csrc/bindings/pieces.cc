// What an operator's route needs of a tensor's identity, its lifetime and its place in the graph.
#include "bindings/common.h"

namespace dtx {
namespace {

py::object FromTensor(const paddle::Tensor& tensor) {
  return py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(tensor, false));
}

paddle::Tensor& TensorOf(py::handle object) {
  if (paddle::Tensor* tensor = TensorOrNull(object)) return *tensor;
  Raise("ArgumentTypeError", "expected a tensor. Convert it with paddle.to_tensor.");
}

// An alias of the local memory of `value`, at the place that `position` has in the graph.
py::object InGraphAt(py::handle value, py::handle position) {
  auto alias = std::make_shared<DenseTensor>();
  *alias = Local(value);
  paddle::Tensor tensor(std::move(alias));
  tensor.set_autograd_meta(TensorOf(position).mutable_autograd_meta());
  return FromTensor(tensor);
}

// Paddle overwrites a gradient that it holds the last reference to. This piece counts the
// references to its DistTensor as its own, so it needs no copy. None if others share its memory.
py::object GradientPiece(py::handle gradient) {
  DenseTensor* piece = Dist(gradient).unsafe_mutable_value();
  if (!HasData(*piece) || piece->Holder().use_count() > 1) return py::none();
  return ToPython(std::shared_ptr<DenseTensor>(TensorOf(gradient).impl(), piece));
}

// Keeps `object` alive as long as any tensor over this one's DistTensor, detached ones included.
void Attach(py::handle tensor, py::object object) {
  const auto impl = TensorOf(tensor).impl();
  auto release = [owner = impl, held = object.release()](phi::TensorBase*) mutable {
    owner.reset();
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire locked;
    held.dec_ref();
  };
  TensorOf(tensor).set_impl(std::shared_ptr<phi::TensorBase>(impl.get(), std::move(release)));
}

struct WeakTensor {
  std::weak_ptr<phi::TensorBase> impl;
};

}  // namespace

void BindPieces(py::module_& module) {
  module.def("in_graph_at", &InGraphAt);
  module.def("gradient_piece", &GradientPiece);
  module.def("attach", &Attach);
  module.def("take_place_in_graph", [](py::handle tensor, py::handle other) {
    TensorOf(tensor).set_autograd_meta(TensorOf(other).mutable_autograd_meta());
  });
  module.def("identity", [](py::handle tensor) {
    return reinterpret_cast<uintptr_t>(TensorOf(tensor).impl().get());
  });
  module.def("address_of", [](py::handle tensor) {
    return reinterpret_cast<uintptr_t>(Local(tensor).Holder().get());
  });
  module.def("is_saved", [](py::handle tensor) { return TensorOf(tensor).impl().use_count() > 1; });
  module.def("version_of", [](py::handle tensor) {
    return Local(tensor).InplaceVersionCounter().CurrentVersion();
  });
  py::class_<WeakTensor>(module, "WeakTensor", py::module_local())
      .def(py::init([](py::handle tensor) { return WeakTensor{TensorOf(tensor).impl()}; }))
      .def("get", [](const WeakTensor& weak) -> py::object {
        auto impl = weak.impl.lock();
        return impl ? ToPython(std::move(impl)) : py::none();
      });
}

}  // namespace dtx

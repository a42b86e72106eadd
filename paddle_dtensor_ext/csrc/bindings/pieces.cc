// What an operator's route needs of a tensor's identity, its lifetime and its place in the graph.
#include "bindings/common.h"

namespace dtx {

void BindPieces(py::module_& module) {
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
}

}  // namespace dtx

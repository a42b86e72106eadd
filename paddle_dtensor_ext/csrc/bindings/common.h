// What all bindings share: getting at Paddle's tensors, and raising the package's errors.
//
// Paddle's own pybind classes (ProcessMesh, Placement, Place) do not cross into another module, so
// only tensors and plain values do.
#pragma once

#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/distributed/auto_parallel/dist_tensor.h"
#include "paddle/utils/pybind.h"

namespace dtx {

namespace py = pybind11;
using phi::DenseTensor;
using phi::distributed::DistTensor;
using Sizes = std::vector<int64_t>;
// The allocation type, the device's index, and a custom device's name.
using Device = std::tuple<int, int, std::string>;

// For a file of private_abi/. Python refuses a Paddle for which `holds` returns false.
inline void CheckAtLoad(py::module_& module, const char* assumption, bool (*holds)()) {
  module.attr("checks")[assumption] = py::cpp_function(holds);
}

[[noreturn]] inline void Raise(const char* error_class, const std::string& message) {
  py::object type = py::module_::import("paddle_dtensor_ext.errors").attr(error_class);
  PyErr_SetString(type.ptr(), message.c_str());
  throw py::error_already_set();
}

inline paddle::Tensor* TensorOrNull(py::handle object) {
  if (!paddle::pybind::PyCheckTensor(object.ptr())) return nullptr;
  return &reinterpret_cast<paddle::pybind::TensorObject*>(object.ptr())->tensor;
}

inline paddle::Tensor& TensorOf(py::handle object) {
  if (paddle::Tensor* tensor = TensorOrNull(object)) return *tensor;
  Raise("ArgumentTypeError", "expected a tensor. Convert it with paddle.to_tensor.");
}

inline DistTensor* DistOrNull(py::handle object) {
  paddle::Tensor* tensor = TensorOrNull(object);
  if (!tensor || !tensor->impl() || !tensor->is_dist_tensor()) return nullptr;
  return static_cast<DistTensor*>(tensor->impl().get());
}

inline DenseTensor* DenseOrNull(py::handle object) {
  paddle::Tensor* tensor = TensorOrNull(object);
  if (!tensor || !tensor->impl() || !tensor->is_dense_tensor()) return nullptr;
  return static_cast<DenseTensor*>(tensor->impl().get());
}

inline DistTensor& Dist(py::handle object) {
  if (DistTensor* dist = DistOrNull(object)) return *dist;
  Raise("ArgumentTypeError", "expected a DistTensor. Make one with shard_tensor.");
}

// A dense tensor's storage, or that of a DistTensor's shard.
inline DenseTensor& Local(py::handle object) {
  if (DenseTensor* dense = DenseOrNull(object)) return *dense;
  if (DistTensor* dist = DistOrNull(object)) return *dist->unsafe_mutable_value();
  Raise("ArgumentTypeError",
        "expected a dense tensor or a DistTensor. Convert it with to_dense().");
}

// An empty shard has data, all none of it. A lazy parameter, or a tensor of another mesh, has not.
inline bool HasData(const DenseTensor& tensor) {
  return tensor.Holder() && (tensor.Holder()->ptr() || tensor.numel() == 0);
}

inline py::object ToPython(const paddle::Tensor& tensor) {
  return py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(tensor, false));
}

inline py::object ToPython(std::shared_ptr<phi::TensorBase> impl) {
  return ToPython(paddle::Tensor(std::move(impl)));
}

// A dense tensor over the same memory, with the same count of changes, outside any graph.
inline py::object AliasOf(const DenseTensor& local) {
  auto alias = std::make_shared<DenseTensor>();
  *alias = local;
  return ToPython(std::move(alias));
}

inline phi::DDim ToDims(const Sizes& sizes) {
  if (sizes.size() > phi::DDim::kMaxRank) {
    Raise("UnsupportedError", "Paddle's tensors have at most 9 dims, and this one has " +
                                  std::to_string(sizes.size()) + ". Merge some with reshape.");
  }
  return phi::DDim(sizes.data(), static_cast<int>(sizes.size()));
}

inline py::tuple ToTuple(const phi::DDim& dims) {
  py::tuple sizes(std::max(dims.size(), 0));
  for (int dim = 0; dim < dims.size(); ++dim) sizes[dim] = dims[dim];
  return sizes;
}

inline phi::Place ToPlace(const Device& device) {
  const auto& [type, index, name] = device;
  return phi::Place(static_cast<phi::AllocationType>(type), static_cast<int8_t>(index), name);
}

}  // namespace dtx

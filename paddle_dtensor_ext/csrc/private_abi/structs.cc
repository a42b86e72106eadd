// What runtime/self_check.py compares: our idea of Paddle's structs, and what Paddle does with
// them.
//
// Nothing here lets Paddle write to an object that we sized, so it is safe in a mis-built module.
#include <algorithm>
#include <array>

#include "bindings/common.h"

namespace dtx {
namespace {

// Our size for T, and how many bytes Paddle's own constructor writes, given room to spare.
template <typename T, typename... Args>
std::pair<size_t, size_t> Extent(const Args&... args) {
  constexpr unsigned char kUnwritten = 0xa5;
  // Never destroyed: the destructor may be inline, and so have our idea of T.
  alignas(T) static std::array<volatile unsigned char, sizeof(T) + 4096> room;
  std::fill(room.begin(), room.end(), kUnwritten);
  // Hides from the optimizer that the bytes are T's, which it would take as unset before `new`.
  void* volatile address = const_cast<unsigned char*>(room.data());
  new (address) T(args...);
  size_t written = room.size();
  while (written > 0 && room[written - 1] == kUnwritten) --written;
  return {sizeof(T), written};
}

py::dict StructSizes(py::type tensor_type) {
  namespace pd = phi::distributed;
  py::dict sizes;
  sizes["Python's Tensor"] =
      std::pair(sizeof(paddle::pybind::TensorObject),
                reinterpret_cast<PyTypeObject*>(tensor_type.ptr())->tp_basicsize);
  sizes["DenseTensor"] = Extent<DenseTensor>();
  sizes["DenseTensorMeta"] = Extent<phi::DenseTensorMeta>();
  sizes["DistTensor"] = Extent<DistTensor>();
  sizes["ProcessMesh"] = Extent<pd::ProcessMesh>(Sizes{1}, Sizes{0}, std::vector<std::string>{"x"});
  sizes["TensorDistAttr"] = Extent<pd::TensorDistAttr>(Sizes{1});
  return sizes;
}

// Whether our inline accessors find the members that Paddle's compiled ones do. This compares
// addresses, and so follows no pointer that a wrong offset could have produced.
py::dict MembersFound(py::handle tensor) {
  py::dict found;
  // Called through this, a virtual method is Paddle's copy.
  const phi::TensorBase* volatile base = TensorOrNull(tensor)->impl().get();
  if (const DistTensor* dist = DistOrNull(tensor)) {
    found["DistTensor's shape"] = &base->dims() == &dist->DistTensor::dims();
    found["DistTensor's shard"] = &dist->local_dims() == &dist->value().meta().dims;
  } else if (const DenseTensor* dense = DenseOrNull(tensor)) {
    found["DenseTensor's shape"] = &base->dims() == &dense->meta().dims;
    found["DenseTensor's storage"] = &base->place() == &dense->Holder()->Allocation::place();
  }
  return found;
}

// The fields of a dense tensor or a shard that our inline code reads.
py::dict DenseFields(py::handle tensor) {
  DenseTensor& local = Local(tensor);
  py::dict fields;
  fields["shape"] = ToTuple(local.meta().dims);
  fields["strides"] = ToTuple(local.strides());
  fields["dtype"] = static_cast<int>(local.meta().dtype);
  fields["address"] = reinterpret_cast<uintptr_t>(local.Holder()->ptr()) + local.meta().offset;
  fields["version"] = local.InplaceVersionCounter().CurrentVersion();
  return fields;
}

}  // namespace

void BindStructs(py::module_& module) {
  module.attr("paddle_version") = DTX_PADDLE_VERSION;
  module.def("struct_sizes", &StructSizes);
  module.def("members_found", &MembersFound);
  module.def("dense_fields", &DenseFields);
}

}  // namespace dtx

// Allocating local tensors and reaching their bytes. None of it depends on Paddle's current mode.
#include "bindings/memory.h"

#include <sys/mman.h>

#include <cstring>

#include "paddle/phi/common/memory_utils.h"

namespace dtx {

std::shared_ptr<phi::Allocation> AllocateOnDevice(const phi::Place& place, size_t bytes);

namespace {

constexpr size_t kHugePage = size_t{2} << 20;

// Page faults are most of the cost of filling fresh memory, and huge pages need 512 times fewer.
void AskForHugePages(void* data, size_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t start = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t stop = (address + bytes) & ~(kHugePage - 1);
  if (stop > start) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}

bool IsHost(const phi::Place& place) {
  return place.GetType() == phi::AllocationType::CPU ||
         place.GetType() == phi::AllocationType::GPUPINNED;
}

py::object Allocate(const Sizes& shape, int dtype, const Device& device) {
  const phi::DenseTensorMeta meta(static_cast<phi::DataType>(dtype), ToDims(shape));
  size_t bytes = phi::SizeOf(meta.dtype);
  for (int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) {
      Raise("LayoutError", "no tensor can have the shape [" + meta.dims.to_str() + "]. Check it.");
    }
  }
  // Paddle takes a null pointer for "not initialized", so an empty tensor gets a byte too.
  const phi::Place place = ToPlace(device);
  bytes = std::max<size_t>(bytes, 1);
  auto holder =
      IsHost(place) ? phi::memory_utils::AllocShared(place, bytes) : AllocateOnDevice(place, bytes);
  if (place.GetType() == phi::AllocationType::CPU) AskForHugePages(holder->ptr(), bytes);
  return ToPython(std::make_shared<DenseTensor>(holder, meta));
}

DenseTensor& WithData(py::handle tensor) {
  DenseTensor& local = Local(tensor);
  if (!HasData(local)) Raise("ArgumentError", "the tensor has no data. Give it a value first.");
  return local;
}

// The bytes from a tensor's first element to the end of its allocation, which this keeps alive.
struct Bytes {
  explicit Bytes(const DenseTensor& tensor, size_t limit = SIZE_MAX)
      : holder(tensor.Holder()),
        offset(std::min(tensor.meta().offset, holder->size())),
        limit(limit) {}

  char* data() const { return static_cast<char*>(holder->ptr()) + offset; }
  size_t size() const { return std::min(holder->size() - offset, limit); }

  void CheckRange(size_t start, size_t count) const {
    if (start > size() || count > size() - start) throw py::index_error("past the tensor's end");
  }

  std::shared_ptr<phi::Allocation> holder;
  size_t offset, limit;
};

// The buffer, offset, shape and strides in elements from which NumPy makes a view.
py::tuple HostBuffer(py::handle tensor) {
  const DenseTensor& local = WithData(tensor);
  if (!IsHost(local.place())) throw py::value_error("device memory is not a host buffer");
  py::object strides = py::none();
  if (!local.meta().is_contiguous()) strides = ToTuple(local.strides());
  // From the allocation's start, since a reversed view reaches below its first element.
  Bytes bytes(local);
  const size_t offset = std::exchange(bytes.offset, 0);
  return py::make_tuple(bytes, offset, ToTuple(local.dims()), strides);
}

// The bytes of a contiguous host tensor of this shape, marked as written. None for any other.
py::object BytesToOverwrite(py::handle tensor, const Sizes& shape) {
  DenseTensor& local = Local(tensor);
  if (!HasData(local) || !IsHost(local.place()) || local.dims() != ToDims(shape) ||
      !local.meta().is_contiguous()) {
    return py::none();
  }
  local.InplaceVersionCounter().Bump();
  return py::cast(Bytes(local, local.numel() * phi::SizeOf(local.dtype())));
}

// A contiguous tensor over part of another's bytes.
py::object Reinterpret(py::handle tensor, size_t start, const Sizes& shape, int dtype) {
  const Bytes bytes(WithData(tensor));
  phi::DenseTensorMeta meta(static_cast<phi::DataType>(dtype), ToDims(shape));
  bytes.CheckRange(start, common::product(meta.dims) * phi::SizeOf(meta.dtype));
  meta.offset = bytes.offset + start;
  return ToPython(std::make_shared<DenseTensor>(bytes.holder, meta));
}

bool SharesMemory(py::handle first, py::handle second) {
  const auto &a = Local(first).Holder(), &b = Local(second).Holder();
  if (!a || !b) return false;
  const auto a_start = reinterpret_cast<uintptr_t>(a->ptr());
  const auto b_start = reinterpret_cast<uintptr_t>(b->ptr());
  return a_start < b_start + b->size() && b_start < a_start + a->size();
}

py::object DeviceOf(py::handle tensor) {
  const auto& holder = Local(tensor).Holder();
  if (!holder || holder->place().GetType() == phi::AllocationType::UNDEFINED) return py::none();
  const phi::Place& place = holder->place();
  return py::make_tuple(static_cast<int>(place.GetType()), static_cast<int>(place.GetDeviceId()),
                        place.GetDeviceType());
}

// Row by row. Paddle's kernel works out each element's address, which takes ten times as long.
template <size_t kBytes>
char* Pack(const phi::DenseTensorMeta& meta, int dim, const char* from, char* into) {
  const int64_t count = meta.dims[dim], step = meta.strides[dim] * int64_t{kBytes};
  const bool is_row = dim == meta.dims.size() - 1;
  if (is_row && step == kBytes) return static_cast<char*>(mempcpy(into, from, count * kBytes));
  for (int64_t at = 0; at < count; ++at, from += step) {
    into = is_row ? static_cast<char*>(mempcpy(into, from, kBytes))
                  : Pack<kBytes>(meta, dim + 1, from, into);
  }
  return into;
}

}  // namespace

DenseTensor Packed(const DenseTensor& strided) {
  const size_t bytes = phi::SizeOf(strided.dtype());
  const bool is_on_cpu = strided.place().GetType() == phi::AllocationType::CPU;
  if (!is_on_cpu || !strided.numel() || strided.dims().size() < 1) {
    return Local(AliasOf(strided).attr("contiguous")());
  }
  const auto holder = phi::memory_utils::AllocShared(strided.place(), strided.numel() * bytes);
  const auto pack = bytes == 1   ? Pack<1>
                    : bytes == 2 ? Pack<2>
                    : bytes == 4 ? Pack<4>
                    : bytes == 8 ? Pack<8>
                                 : Pack<16>;
  const char* first = static_cast<char*>(strided.Holder()->ptr()) + strided.meta().offset;
  pack(strided.meta(), 0, first, static_cast<char*>(holder->ptr()));
  return DenseTensor(holder, phi::DenseTensorMeta(strided.dtype(), strided.dims()));
}

void BindMemory(py::module_& module) {
  py::class_<Bytes>(module, "Bytes", py::module_local(), py::buffer_protocol())
      .def_buffer([](Bytes& bytes) {
        return py::buffer_info(reinterpret_cast<uint8_t*>(bytes.data()), bytes.size());
      });
  module.def("allocate", &Allocate);
  module.def("host_buffer", &HostBuffer);
  module.def("bytes_to_overwrite", &BytesToOverwrite);
  module.def("reinterpret", &Reinterpret);
  module.def("detached", [](py::handle tensor) { return AliasOf(Local(tensor)); });
  module.def("packed", [](py::handle tensor) { return AliasOf(Packed(WithData(tensor))); });
  module.def("shares_memory", &SharesMemory);
  module.def("device_of", &DeviceOf);
  module.def("dtype_of", [](py::handle tensor) { return static_cast<int>(Local(tensor).dtype()); });
  module.def("local_shape", [](py::handle tensor) { return ToTuple(Local(tensor).dims()); });
  module.def("has_data", [](py::handle tensor) { return HasData(Local(tensor)); });
  module.def("is_dense", [](py::handle object) { return DenseOrNull(object) != nullptr; });
  module.def("is_contiguous",
             [](py::handle tensor) { return Local(tensor).meta().is_contiguous(); });
  module.def("bump_version",
             [](py::handle tensor) { Local(tensor).InplaceVersionCounter().Bump(); });
}

}  // namespace dtx

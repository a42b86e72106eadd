// Copies and arithmetic on a device's stream. Nothing here waits for the device, records a
// gradient or depends on Paddle's current mode, and no pointer is followed on the host.
#include <numeric>

#include "bindings/common.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/common/memory_utils.h"

#include "private_abi/device_kernels.h"

namespace dtx {
namespace {

// A box of a tensor in bytes: the last dim runs over one element.
struct Region {
  Region(py::handle object, const Sizes& start, const Sizes& shape) : tensor(Local(object)) {
    if (!HasData(tensor)) Raise("ArgumentError", "the tensor has no data. Give it a value first.");
    const size_t rank = tensor.dims().size();
    if (start.size() != rank || shape.size() != rank) throw py::index_error("not a box of it");
    const int64_t width = phi::SizeOf(tensor.dtype());
    const phi::DDim steps = tensor.meta().is_contiguous()
                                ? phi::DenseTensorMeta::calc_strides(tensor.dims())
                                : tensor.strides();
    for (size_t dim = 0; dim < rank; ++dim) {
      if (start[dim] < 0 || shape[dim] < 1 || shape[dim] > tensor.dims()[dim] - start[dim]) {
        throw py::index_error("the box is empty, or past the tensor's end");
      }
      strides.push_back(steps[dim] * width);
      offset += start[dim] * strides.back();
    }
    strides.push_back(1);
  }

  char* data() const { return static_cast<char*>(tensor.Holder()->ptr()) + offset; }

  DenseTensor AsWords(const Sizes& shape, phi::DataType dtype) const {
    phi::DenseTensorMeta meta(dtype, ToDims(shape));
    meta.strides = ToDims(strides);
    meta.offset = offset;
    return DenseTensor(tensor.Holder(), meta);
  }

  const DenseTensor& tensor;
  int64_t offset = tensor.meta().offset;
  Sizes strides;
};

// The shape in bytes with the fewest dims that describes both regions. Their strides follow it.
Sizes MergeDims(const Sizes& shape, Region& a, Region& b) {
  Sizes merged{static_cast<int64_t>(phi::SizeOf(a.tensor.dtype()))}, a_strides{1}, b_strides{1};
  for (size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] == 1) continue;
    if (a.strides[dim] == a_strides[0] * merged[0] && b.strides[dim] == b_strides[0] * merged[0]) {
      merged[0] *= shape[dim];
    } else {
      merged.insert(merged.begin(), shape[dim]);
      a_strides.insert(a_strides.begin(), a.strides[dim]);
      b_strides.insert(b_strides.begin(), b.strides[dim]);
    }
  }
  a.strides = a_strides;
  b.strides = b_strides;
  return merged;
}

// One launch of Paddle's strided_copy kernel on the widest aligned integers, so that it serves
// every dtype. False where the device lacks the kernel.
bool CopyByKernel(Region target, Region source, Sizes shape) {
  const phi::Place place = target.tensor.place();
  if (place != source.tensor.place()) return false;
  int64_t word = std::gcd(int64_t{8}, shape.back());
  for (const Region* region : {&target, &source}) {
    word = std::gcd(word, static_cast<int64_t>(reinterpret_cast<uintptr_t>(region->data()) % 8));
    for (size_t dim = 0; dim + 1 < shape.size(); ++dim) word = std::gcd(word, region->strides[dim]);
  }
  for (Region* region : {&target, &source}) {
    for (size_t dim = 0; dim + 1 < shape.size(); ++dim) region->strides[dim] /= word;
    if (shape.back() == word) region->strides.pop_back();
  }
  if ((shape.back() /= word) == 1) shape.pop_back();

  using phi::DataType;
  const DataType dtype = word == 8   ? DataType::INT64
                         : word == 4 ? DataType::INT32
                         : word == 2 ? DataType::INT16
                                     : DataType::UINT8;
  const StridedCopy run = FindStridedCopy(place, dtype);
  if (!run || shape.size() > phi::DDim::kMaxRank) return false;
  DenseTensor out = target.AsWords(shape, dtype);
  run(Enter(place), source.AsWords(shape, dtype), shape, target.strides, target.offset, &out);
  return true;
}

// Without a stream, each copy blocks.
void CopyRuns(const Region& target, char* to, const Region& source, const char* from,
              const Sizes& shape, size_t dim, void* stream) {
  if (dim + 1 < shape.size()) {
    for (int64_t index = 0; index < shape[dim]; ++index) {
      CopyRuns(target, to + index * target.strides[dim], source, from + index * source.strides[dim],
               shape, dim + 1, stream);
    }
    return;
  }
  const phi::Place &to_place = target.tensor.place(), &from_place = source.tensor.place();
  if (stream) {
    phi::memory_utils::Copy(to_place, to, from_place, from, shape[dim], stream);
  } else {
    phi::memory_utils::Copy(to_place, to, from_place, from, shape[dim]);
  }
}

// Host memory at either end must be left alone until `stream` has passed the copy.
void EnqueueCopy(py::handle to, const Sizes& to_start, py::handle from, const Sizes& from_start,
                 const Sizes& shape, uintptr_t stream) {
  Region target(to, to_start, shape), source(from, from_start, shape);
  if (target.tensor.dtype() != source.tensor.dtype()) throw py::value_error("the dtypes differ");
  const Sizes bytes = MergeDims(shape, target, source);
  if (bytes.size() > 1 && CopyByKernel(target, source, bytes)) return;
  CopyRuns(target, target.data(), source, source.data(), bytes, 0, reinterpret_cast<void*>(stream));
}

// The box as a contiguous tensor over the same memory, or None when it has gaps.
py::object RunOf(py::handle tensor, const Sizes& start, const Sizes& shape) {
  Region region(tensor, start, shape), same = region;
  if (MergeDims(shape, region, same).size() > 1) return py::none();
  phi::DenseTensorMeta meta(region.tensor.dtype(), ToDims(shape));
  meta.offset = region.offset;
  return ToPython(std::make_shared<DenseTensor>(region.tensor.Holder(), meta));
}

paddle::Tensor Operand(py::handle tensor) {
  auto alias = std::make_shared<DenseTensor>();
  *alias = Local(tensor);
  Enter(alias->place());
  return paddle::Tensor(alias);
}

py::object Cast(py::handle tensor, int dtype) {
  const auto type = static_cast<phi::DataType>(dtype);
  return ToPython(paddle::experimental::cast(Operand(tensor), type).impl());
}

py::object Multiply(py::handle tensor, double factor) {
  return ToPython(paddle::experimental::scale(Operand(tensor), factor, 0.0f, true).impl());
}

// Integers are rounded toward zero.
py::object Divide(py::handle tensor, int64_t divisor) {
  const paddle::Tensor values = Operand(tensor);
  const paddle::Tensor by =
      paddle::experimental::full(Sizes{}, divisor, values.dtype(), values.place());
  return ToPython(paddle::experimental::divide(values, by).impl());
}

}  // namespace

// As Paddle's own kernels allocate: from the current stream's pool, or from that of the CUDA graph
// being captured, whose replays go on writing to memory that its tensors have given back.
std::shared_ptr<phi::Allocation> AllocateOnDevice(const phi::Place& place, size_t bytes) {
  if (bytes > INT64_MAX) throw std::bad_alloc();
  const phi::DenseTensorMeta meta(phi::DataType::UINT8, ToDims({static_cast<int64_t>(bytes)}));
  DenseTensor buffer(std::shared_ptr<phi::Allocation>(), meta);
  Enter(place).Alloc(&buffer, phi::DataType::UINT8);
  return buffer.Holder();
}

void BindDevice(py::module_& module) {
  module.def("enqueue_copy", &EnqueueCopy);
  module.def("run_of", &RunOf);
  module.def("cast", &Cast);
  module.def("multiply", &Multiply);
  module.def("divide", &Divide);
}

}  // namespace dtx

// The fills and dropout as Paddle custom ops. fill/kernels.py calls them, and checks the arguments
// first.
//
// Every fill takes `kind` and `parameters` (see kernels/request.h), the whole tensor's `shape`, the
// box's `corner`, the most `threads` and the widest `instruction_set` that it may use, and a GPU's
// `stream`.
#include <random>
#include <string>
#include <vector>

#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/generator.h"

#include "kernels/cpu_fill.h"
#ifdef DTX_CUDA_KERNELS
#include "kernels/cuda_fill.h"
#endif

namespace dtx::ops {

namespace {

using Numbers = std::vector<int64_t>;
using kernels::require;
using paddle::Tensor;
using phi::DataType;

kernels::Kind KindNamed(const std::string& name) {
  // In the order of kernels::Kind.
  const char* const names[] = {
      "uniform", "normal",      "truncated_normal", "integers",        "constant", "eye",
      "arange",  "running_sum", "linspace",         "single_linspace", "logspace"};
  for (size_t n = 0; n < std::size(names); ++n) {
    if (name == names[n]) return static_cast<kernels::Kind>(n);
  }
  throw std::invalid_argument("there is no fill named " + name);
}

kernels::Type TypeOf(DataType dtype) {
  switch (dtype) {
    case DataType::FLOAT16:
      return kernels::Type::kFloat16;
    case DataType::BFLOAT16:
      return kernels::Type::kBfloat16;
    case DataType::FLOAT32:
      return kernels::Type::kFloat32;
    case DataType::FLOAT64:
      return kernels::Type::kFloat64;
    case DataType::INT32:
      return kernels::Type::kInt32;
    case DataType::INT64:
      return kernels::Type::kInt64;
    default:
      return kernels::Type::kOther;
  }
}

bool InHostMemory(const Tensor& tensor) { return tensor.is_cpu() || tensor.is_gpu_pinned(); }

void Fill(Tensor& out, const std::string& kind, const Numbers& parameters, Numbers shape,
          Numbers corner, uint64_t key, int threads, int instruction_set,
          [[maybe_unused]] int64_t stream) {
  require(out.is_dense_tensor(), "a fill needs a dense tensor");
  const auto& dense = static_cast<const phi::DenseTensor&>(*out.impl());
  Numbers box_shape = out.shape();
  DataType dtype = out.dtype();
  kernels::Request request{KindNamed(kind), {}, int(phi::SizeOf(dtype)), {}};
  // A random complex tensor is the real one with a last dim of 2.
  if ((dtype == DataType::COMPLEX64 || dtype == DataType::COMPLEX128) &&
      request.kind <= kernels::Kind::kTruncatedNormal) {
    dtype = dtype == DataType::COMPLEX64 ? DataType::FLOAT32 : DataType::FLOAT64;
    shape.push_back(2);
    box_shape.push_back(2);
    corner.push_back(0);
  }
  request.type = TypeOf(dtype);
  require(parameters.size() <= std::size(request.parameters), "a fill has too many parameters");
  std::copy(parameters.begin(), parameters.end(), request.parameters);
  const kernels::Runs runs = kernels::runs_of(shape, corner, box_shape);
  if (!runs.elements()) return;
  require(dense.initialized() && dense.meta().is_contiguous(), "a fill needs contiguous memory");

  if (InHostMemory(out)) {
    return kernels::cpu_fill(request, runs, key, out.data(), threads,
                             static_cast<kernels::InstructionSet>(instruction_set));
  }
#ifdef DTX_CUDA_KERNELS
  if (out.is_gpu()) {
    const kernels::DeviceGuard guard(out.place().GetDeviceId());
    return kernels::cuda_fill(request, runs, key, out.data(), reinterpret_cast<void*>(stream));
  }
#endif
  require(false, "the native module has no fill kernels for this device");
}

void FillInPlace(Tensor& x, int64_t key, const std::string& kind, const Numbers& parameters,
                 const Numbers& shape, const Numbers& corner, int threads, int instruction_set,
                 int64_t stream) try {
  Fill(x, kind, parameters, shape, corner, key, threads, instruction_set, stream);
} catch (const std::exception& error) {
  PD_THROW(error.what());  // Paddle aborts the process on any exception but its own.
}

bool IsPacked(const Tensor& tensor) {
  return tensor.is_dense_tensor() && tensor.initialized() &&
         static_cast<const phi::DenseTensor&>(*tensor.impl()).meta().is_contiguous();
}

// `parameters` are the bits of the probability and of the scale.
void Dropout(Tensor& out, const Tensor& x, int64_t key, const Numbers& parameters,
             const Numbers& shape, const Numbers& corner, int threads, int instruction_set,
             [[maybe_unused]] int64_t stream) try {
  require(IsPacked(x) && IsPacked(out) && x.shape() == out.shape() && x.dtype() == out.dtype() &&
              x.place() == out.place() && parameters.size() == 2,
          "a dropout needs two parameters, and two contiguous tensors that are alike");
  const kernels::DropoutRequest request{TypeOf(x.dtype()), kernels::bit_cast<double>(parameters[0]),
                                        kernels::bit_cast<double>(parameters[1])};
  const kernels::Runs runs = kernels::runs_of(shape, corner, x.shape());
  if (InHostMemory(x)) {
    return kernels::cpu_dropout(request, runs, key, x.data(), out.data(), threads,
                                static_cast<kernels::InstructionSet>(instruction_set));
  }
#ifdef DTX_CUDA_KERNELS
  if (x.is_gpu()) {
    const kernels::DeviceGuard guard(x.place().GetDeviceId());
    return kernels::cuda_dropout(request, runs, key, x.data(), out.data(),
                                 reinterpret_cast<void*>(stream));
  }
#endif
  require(false, "the native module has no dropout kernel for this device");
} catch (const std::exception& error) {
  PD_THROW(error.what());
}

std::vector<Tensor> OneNumber(int64_t number) {
  Tensor out = paddle::experimental::empty({1}, DataType::INT64, phi::CPUPlace());
  *out.data<int64_t>() = number;
  return {out};
}

// The engine's raw output, which the C++ standard fixes; its distributions differ by library.
std::vector<Tensor> DrawKey(const Tensor&) {
  return OneNumber(int64_t((*phi::DefaultCPUGenerator()->GetCPUEngine())()));
}

std::vector<Numbers> KeyShape(const Numbers&) { return {{1}}; }
std::vector<DataType> KeyDtype(const DataType&) { return {DataType::INT64}; }

// For a tensor in host memory, the best instruction set. For any other, 0 if there are kernels for
// its device, and -1 if there are none.
std::vector<Tensor> FillSupport(const Tensor& x) {
  int support = InHostMemory(x) ? int(kernels::best_instruction_set()) : -1;
#ifdef DTX_CUDA_KERNELS
  if (x.is_gpu() && kernels::cuda_fill_runs_on(x.place().GetDeviceId())) support = 0;
#endif
  return OneNumber(support);
}

}  // namespace
}  // namespace dtx::ops

PD_BUILD_OP(dtx_fill_)
    .Inputs({"X"})
    .Outputs({"Out"})
    .SetInplaceMap({{"X", "Out"}})
    .Attrs({"key: int64_t", "kind: std::string", "parameters: std::vector<int64_t>",
            "shape: std::vector<int64_t>", "corner: std::vector<int64_t>", "threads: int",
            "instruction_set: int", "stream: int64_t"})
    .SetKernelFn(PD_KERNEL(dtx::ops::FillInPlace));

PD_BUILD_OP(dtx_dropout_)
    .Inputs({"Target", "X"})
    .Outputs({"Out"})
    .SetInplaceMap({{"Target", "Out"}})
    .Attrs({"key: int64_t", "parameters: std::vector<int64_t>", "shape: std::vector<int64_t>",
            "corner: std::vector<int64_t>", "threads: int", "instruction_set: int",
            "stream: int64_t"})
    .SetKernelFn(PD_KERNEL(dtx::ops::Dropout));

// Paddle runs no custom op without an input.
PD_BUILD_OP(dtx_draw_key)
    .Inputs({"Unused"})
    .Outputs({"Key"})
    .SetKernelFn(PD_KERNEL(dtx::ops::DrawKey))
    .SetInferShapeFn(PD_INFER_SHAPE(dtx::ops::KeyShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtx::ops::KeyDtype));

PD_BUILD_OP(dtx_fill_support)
    .Inputs({"X"})
    .Outputs({"Support"})
    .SetKernelFn(PD_KERNEL(dtx::ops::FillSupport))
    .SetInferShapeFn(PD_INFER_SHAPE(dtx::ops::KeyShape))
    .SetInferDtypeFn(PD_INFER_DTYPE(dtx::ops::KeyDtype));

// Paddle's strided_copy kernel and its choice of GPU, for which it has no public functions.
#include "private_abi/device_kernels.h"

#include "paddle/phi/api/include/context_pool.h"
// With oneDNN, this header also declares a helper on oneDNN's types, which Paddle 2.6 does not
// ship.
#pragma push_macro("PADDLE_WITH_DNNL")
#undef PADDLE_WITH_DNNL
#include "paddle/phi/core/kernel_factory.h"
#pragma pop_macro("PADDLE_WITH_DNNL")

// Only CUDA builds have it, and its header needs the toolkit's.
namespace phi::backends::gpu {
__attribute__((weak, visibility("default"))) void SetDeviceId(int);
}

namespace dtx {
namespace {

// Not a plug-in's: its kernels take other arguments if it registers them through the C interface.
phi::Backend BackendOf(const phi::Place& place) {
  switch (place.GetType()) {
    case phi::AllocationType::CPU:
      return phi::Backend::CPU;
    case phi::AllocationType::GPU:
      return phi::Backend::GPU;
    case phi::AllocationType::XPU:
      return phi::Backend::XPU;
    default:
      return phi::Backend::UNDEFINED;
  }
}

const phi::Kernel& StridedCopyKernel(phi::Backend backend, phi::DataType dtype) {
  return phi::KernelFactory::Instance().SelectKernel("strided_copy",
                                                     {backend, phi::DataLayout::ALL_LAYOUT, dtype});
}

bool StridedCopyFits() {
  using Type = phi::AttributeType;
  const auto& arguments = StridedCopyKernel(phi::Backend::CPU, phi::DataType::UINT8).args_def();
  std::vector<Type> attributes;
  for (const auto& attribute : arguments.attribute_defs())
    attributes.push_back(attribute.type_index);
  return arguments.input_defs().size() == 1 && arguments.output_defs().size() == 1 &&
         attributes == std::vector{Type::INT64S, Type::INT64S, Type::INT64};
}

bool CanChooseGpu() { return !DTX_CUDA_BUILD || phi::backends::gpu::SetDeviceId; }

}  // namespace

const phi::DeviceContext& Enter(const phi::Place& place) {
  if (place.GetType() == phi::AllocationType::GPU && phi::backends::gpu::SetDeviceId) {
    phi::backends::gpu::SetDeviceId(place.GetDeviceId());
  }
  return *paddle::experimental::DeviceContextPool::Instance().Get(place);
}

StridedCopy FindStridedCopy(const phi::Place& place, phi::DataType dtype) {
  const phi::Backend backend = BackendOf(place);
  if (backend == phi::Backend::UNDEFINED) return nullptr;
  return StridedCopyKernel(backend, dtype).GetVariadicKernelFn<StridedCopy>();
}

void BindDeviceKernels(py::module_& module) {
  CheckAtLoad(module, "strided_copy takes a shape, strides and an offset", &StridedCopyFits);
  CheckAtLoad(module, "a CUDA build has SetDeviceId", &CanChooseGpu);
}

}  // namespace dtx

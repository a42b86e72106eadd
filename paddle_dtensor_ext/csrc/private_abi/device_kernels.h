#pragma once

#include "bindings/common.h"
#include "paddle/phi/core/device_context.h"

namespace dtx {

// The place's context. A GPU becomes the thread's current one, as launching a kernel needs.
const phi::DeviceContext& Enter(const phi::Place& place);

// Takes the source; the target's shape, strides and offset; and the target.
using StridedCopy = void (*)(const phi::DeviceContext&, const DenseTensor&, const Sizes&,
                             const Sizes&, int64_t, DenseTensor*);
// Null where the device lacks the kernel.
StridedCopy FindStridedCopy(const phi::Place& place, phi::DataType dtype);

}  // namespace dtx

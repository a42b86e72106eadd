#pragma once

#include "bindings/common.h"

namespace dtx {

// A contiguous copy of a strided tensor with data.
DenseTensor Packed(const DenseTensor& strided);

}  // namespace dtx

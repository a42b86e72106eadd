// Paddle's headers declare Tensor::stream only under PADDLE_WITH_CUDA, which this file alone gets.
#include "paddle/phi/api/include/tensor.h"

namespace dtx::ops {

void* CurrentStream(const paddle::Tensor& tensor) { return tensor.stream(); }

}  // namespace dtx::ops

// A box of a tensor, seen as equally long runs of consecutive row-major indices.
#pragma once

#include <stdexcept>
#include <vector>

#include "scalar.h"

namespace dtx::kernels {

struct Runs {
  static constexpr int kMaxDims = 10;  // Paddle's nine, and the parts of a complex number.

  uint64_t first = 0, length = 1, count = 1;
  // The dims that the runs step through, innermost first.
  int dims = 0;
  uint64_t sizes[kMaxDims] = {}, strides[kMaxDims] = {};

  DTX_INLINE uint64_t elements() const { return length * count; }

  // The index in the whole tensor at which a run starts.
  DTX_INLINE uint64_t start(uint64_t run) const {
    uint64_t index = first;
    for (int dim = 0; dim < dims - 1; ++dim) {
      index += run % sizes[dim] * strides[dim];
      run /= sizes[dim];
    }
    return dims ? index + run * strides[dims - 1] : index;
  }
};

// The box of `box_shape` whose corner is at `corner` in a tensor of `shape`.
inline Runs runs_of(const std::vector<int64_t>& shape, const std::vector<int64_t>& corner,
                    const std::vector<int64_t>& box_shape) {
  if (corner.size() != shape.size() || box_shape.size() != shape.size() ||
      shape.size() > Runs::kMaxDims) {
    throw std::invalid_argument("the box and the tensor must have the same rank, of at most 10");
  }
  Runs runs;
  int64_t stride = 1;
  for (size_t dim = shape.size(); dim-- > 0;) {
    const int64_t size = box_shape[dim];
    if (size < 0 || corner[dim] < 0 || size > shape[dim] || corner[dim] > shape[dim] - size) {
      throw std::invalid_argument("the box reaches outside the tensor");
    }
    int64_t next_stride;
    if (__builtin_mul_overflow(stride, shape[dim], &next_stride)) {
      throw std::invalid_argument("the tensor has 2^63 elements or more");
    }
    runs.first += corner[dim] * stride;
    if (runs.length == uint64_t(stride)) {
      runs.length *= size;
    } else if (size != 1) {
      runs.sizes[runs.dims] = size;
      runs.strides[runs.dims++] = stride;
      runs.count *= size;
    }
    stride = next_stride;
  }
  return runs;
}

}  // namespace dtx::kernels

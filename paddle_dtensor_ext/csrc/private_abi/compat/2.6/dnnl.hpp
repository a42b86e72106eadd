// Stands in for oneDNN's header, which the wheel lacks although DenseTensor embeds one of its
// types. Only the sizes matter. Leaving the member out would make DenseTensor too small for
// Paddle's code.
#pragma once

#include <memory>

namespace dnnl {
struct memory {
  enum class format_tag { undef };
  struct desc {
    std::shared_ptr<void> handle;
  };
};
}  // namespace dnnl

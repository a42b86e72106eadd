// Dropout in one pass. The mask is the float32 uniform stream, so it is never stored: the backward
// is the same call on the gradient.
#pragma once

#include "request.h"

namespace dtx::kernels {

struct DropoutRequest {
  Type type;
  double p, scale;
};

template <class Element>
struct Dropout {
  float p;
  uint32_t least;  // The smallest of a word's top 24 bits whose uniform value is at least p.
  Computed<Element> scale;

  DTX_INLINE bool keeps_chance(float chance) const { return chance >= p; }
  DTX_INLINE bool keeps_word(uint32_t word) const { return word >> 8 >= least; }

  // A NaN is handed on untouched, since CPUs and GPUs give different bits for a product with one.
  DTX_INLINE Element apply(Element x, bool keeps) const {
    const Computed<Element> wide = widen(x);
    const Element scaled = narrow<Element>(wide * scale);
    return !keeps ? Element{} : wide == wide ? scaled : x;
  }
};

// Calls visitor(Dropout<Element>), or throws std::invalid_argument.
template <class Visitor>
void visit(const DropoutRequest& request, Visitor visitor) {
  require(request.p >= 0 && request.p <= 1 && request.scale >= 1 && isfinite(float(request.scale)),
          "a dropout needs a probability from 0 to 1, and a finite scale of at least 1");
  const auto visit = [&](auto element) {
    using Element = decltype(element);
    const float p = float(request.p);
    visitor(Dropout<Element>{p, uint32_t(ceilf(p * 0x1p24f)), Computed<Element>(request.scale)});
  };
  if (request.type == Type::kFloat16) return visit(Float16{});
  if (request.type == Type::kBfloat16) return visit(Bfloat16{});
  if (request.type == Type::kFloat32) return visit(float{});
  if (request.type == Type::kFloat64) return visit(double{});
  require(false, "a dropout needs real floating-point elements");
}

}  // namespace dtx::kernels

// What to fill a box with, and the step from that description to a formula and an element type.
#pragma once

#include <limits>
#include <stdexcept>

#include "distributions.h"
#include "runs.h"
#include "sequences.h"

namespace dtx::kernels {

// Each kind's parameters. Reals are the bits of doubles; `number` is an integer or a real, as the
// element type is.
enum class Kind {
  kUniform,          // real low, high
  kNormal,           // real mean, deviation
  kTruncatedNormal,  // real mean, deviation, low, high
  kIntegers,         // integer low, high
  kConstant,         // the element's low and high 64 bits
  kEye,              // the low and high 64 bits of a one; integer rows, columns
  kArange,           // number start, step
  kRunningSum,       // real start, step
  kLinspace,         // real start, stop, step; integer count
  kSingleLinspace,   // the same, computed in float
  kLogspace,         // the same, and real base
};

enum class Type { kFloat16, kBfloat16, kFloat32, kFloat64, kInt32, kInt64, kOther };

struct Request {
  Kind kind;
  Type type;
  int element_size;  // All that kConstant and kEye need to know of the type.
  int64_t parameters[5];

  double real(int position) const { return bit_cast<double>(parameters[position]); }
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// The value of the element that `x` is stored as.
template <class Element>
Computed<Element> stored(double x) {
  if constexpr (kIsHalf<Element>) {
    return widen(narrow<Element>(x));
  } else {
    return Element(x);
  }
}

// The element type's next value below `x`, which is one of its values.
template <class Element, class Real>
Real next_below(Real x) {
  if constexpr (kIsHalf<Element>) {
    const int bits = narrow<Element>(x).bits;
    return widen(Element{uint16_t(x == 0 ? 0x8001 : x > 0 ? bits - 1 : bits + 1)});
  } else {
    return nextafter(x, -std::numeric_limits<Real>::infinity());
  }
}

// The element type's largest value that is at most `x`.
template <class Element>
Computed<Element> at_most(double x) {
  const auto near = stored<Element>(x);
  return near > x ? next_below<Element>(near) : near;
}

template <class Element>
Computed<Element> at_least(double x) {
  return 0 - at_most<Element>(-x);
}

template <class Element, class Real = Computed<Element>>
Uniform<Real> uniform_of(double low, double high) {
  require(low <= high && isfinite(Real(low)) && isfinite(Real(high - low)),
          "a uniform needs finite bounds in order");
  Real least = at_least<Element>(low), most = next_below<Element>(stored<Element>(high));
  if (!(least <= most)) least = most = stored<Element>(low);
  return {Real(low), Real(high - low), least, most};
}

template <class Element, class Real = Computed<Element>>
TruncatedNormal<Real> truncated_normal_of(double mean, double deviation, double low, double high) {
  require(isfinite(mean) && isfinite(deviation) && deviation > 0 && low < high,
          "a truncated normal needs a finite mean, a positive deviation and bounds in order");
  Real least = at_least<Element>(low), most = at_most<Element>(high);
  if (!(least <= most)) least = most = stored<Element>(low);
  return {Real(mean), Real(deviation),          least,
          most,       (low - mean) / deviation, (high - mean) / deviation};
}

template <class Element>
Integers integers_of(int64_t low, int64_t high) {
  using Limits = std::numeric_limits<Element>;
  require(low < high && low >= Limits::min() && high - 1 <= Limits::max(),
          "integers need bounds in order that fit their type");
  const uint64_t count = uint64_t(high) - uint64_t(low);
  return {uint64_t(low), count, (0 - count) % count};
}

template <class Bits, class Visitor>
void visit_bits(const Request& request, Visitor& visitor) {
  Bits bits;
  memcpy(&bits, request.parameters, sizeof bits);
  if (request.kind == Kind::kConstant) return visitor(Constant<Bits>{bits}, Bits{});
  const int64_t rows = request.parameters[2], columns = request.parameters[3];
  require(rows >= 0 && columns >= 0, "an identity matrix needs sizes of at least 0");
  const uint64_t stride = uint64_t(columns) + 1;
  visitor(Eye<Bits>{bits, stride, uint64_t(smaller(rows, columns)) * stride}, Bits{});
}

template <class Element, class Visitor>
void visit_numbers(const Request& request, Visitor& visitor) {
  using Number = Computed<Element>;
  const Kind kind = request.kind;
  const int64_t* integers = request.parameters;
  const double a = request.real(0), b = request.real(1), c = request.real(2), d = request.real(3);
  const auto visit = [&](auto formula) { visitor(formula, Element{}); };
  const Linspace<double> spaced{a, b, c, uint64_t(integers[3])};
  if (kind == Kind::kLinspace) return visit(spaced);
  if (kind == Kind::kLogspace) return visit(Logspace{spaced, request.real(4)});
  if constexpr (std::is_integral_v<Element>) {
    if (kind == Kind::kIntegers) return visit(integers_of<Element>(integers[0], integers[1]));
    if (kind == Kind::kArange) return visit(Arange<int64_t>{integers[0], integers[1]});
  } else {
    if (kind == Kind::kUniform) return visit(uniform_of<Element>(a, b));
    if (kind == Kind::kNormal) return visit(Normal<Number>{Number(a), Number(b)});
    if (kind == Kind::kTruncatedNormal) return visit(truncated_normal_of<Element>(a, b, c, d));
    if (kind == Kind::kArange) return visit(Arange<Number>{Number(a), Number(b)});
    if constexpr (std::is_same_v<Element, float>) {
      if (kind == Kind::kSingleLinspace) {
        return visit(Linspace<float>{float(a), float(b), float(c), spaced.count});
      }
    }
    if constexpr (!kIsHalf<Element>) {
      if (kind == Kind::kRunningSum) {
        require(isfinite(Number(a)) && isfinite(Number(b)), "a range needs finite numbers");
        return visit(RunningSum<Number>{Number(a), Number(b)});
      }
    }
  }
  require(false, "this fill does not make this element type");
}

// Calls visitor(formula, Element{}), or throws std::invalid_argument.
template <class Visitor>
void visit(const Request& request, Visitor visitor) {
  if (request.kind == Kind::kConstant || request.kind == Kind::kEye) {
    if (request.element_size == 1) return visit_bits<uint8_t>(request, visitor);
    if (request.element_size == 2) return visit_bits<uint16_t>(request, visitor);
    if (request.element_size == 4) return visit_bits<uint32_t>(request, visitor);
    if (request.element_size == 8) return visit_bits<uint64_t>(request, visitor);
    if (request.element_size == 16) return visit_bits<Bits128>(request, visitor);
  }
  if (request.type == Type::kFloat16) return visit_numbers<Float16>(request, visitor);
  if (request.type == Type::kBfloat16) return visit_numbers<Bfloat16>(request, visitor);
  if (request.type == Type::kFloat32) return visit_numbers<float>(request, visitor);
  if (request.type == Type::kFloat64) return visit_numbers<double>(request, visitor);
  if (request.type == Type::kInt32) return visit_numbers<int32_t>(request, visitor);
  if (request.type == Type::kInt64) return visit_numbers<int64_t>(request, visitor);
  require(false, "this fill does not make this element type");
}

}  // namespace dtx::kernels

// The deterministic fills. `at` gives the element with a row-major index in the whole tensor.
// The arithmetic is that of Paddle's dense kernels, so that the results are equal.
#pragma once

#include "scalar.h"

namespace dtx::kernels {

// A complex128, of which only the bits matter.
struct Bits128 {
  uint64_t low, high;
};

template <class Bits>
struct Constant {
  using Value = Bits;
  Bits bits;

  DTX_INLINE Bits at(uint64_t) const { return bits; }
};

template <class Bits>
struct Eye {
  using Value = Bits;
  Bits one;
  uint64_t stride, end;  // The ones lie at the multiples of `stride` below `end`.

  DTX_INLINE Bits at(uint64_t index) const {
    return index < end && index % stride == 0 ? one : Bits{};
  }
};

template <class Number>
struct Arange {
  using Value = Number;
  Number start, step;

  DTX_INLINE Number at(uint64_t index) const {
    if constexpr (std::is_integral_v<Number>) {
      return Number(uint64_t(start) + uint64_t(step) * index);
    } else {
      return fused(step, Number(index), start);
    }
  }
};

// Paddle's CPU arange adds the step again and again, rounding each time. Host only.
template <class Real>
struct RunningSum {
  using Value = Real;
  Real start, step;

  // Between two powers of two, every addition after the first moves the sum by the same amount,
  // so a far element takes a few hundred steps to reach.
  Real at(uint64_t index) const {
    Real sum = start;
    while (index >= 2) {
      const Real first = sum, second = first + step;
      sum = second + step;
      index -= 2;
      if (sum == second) return sum;
      if (first == 0 || sum == 0 || (first < 0) != (sum < 0) || ilogb(first) != ilogb(sum))
        continue;
      const double move = double(sum) - second, size = fabs(sum), floor = ldexp(1.0, ilogb(sum));
      const double room = (move < 0) == (sum < 0) ? floor - (size - floor) : size - floor;
      const uint64_t moves = smaller(uint64_t(larger(room / fabs(move) - 2, 0.0)), index);
      sum = Real(sum + double(moves) * move);
      index -= moves;
    }
    return index ? sum + step : sum;
  }
};

// Counts from the nearer end, so that both ends are exact.
template <class Real>
struct Linspace {
  using Value = Real;
  Real start, stop, step;
  uint64_t count;

  DTX_INLINE Real at(uint64_t index) const {
    if (count == 1) return start;
    return index < count / 2 ? start + step * Real(int64_t(index))
                             : stop - step * Real(int64_t(count - 1 - index));
  }
};

// The one fill whose last bit depends on the math library, as the dense result's does.
struct Logspace {
  using Value = double;
  Linspace<double> exponents;
  double base;

  DTX_INLINE double at(uint64_t index) const { return pow(base, exponents.at(index)); }
};

template <class Formula, class = void>
constexpr bool kIsRandom = false;
template <class Formula>
constexpr bool kIsRandom<Formula, std::void_t<decltype(Formula::kWords)>> = true;

}  // namespace dtx::kernels

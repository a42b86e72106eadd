// The logarithm, sine and cosine of the random streams. Each math library rounds these in its own
// way, so they are spelled out in IEEE operations. Changing one changes the streams.
#pragma once

#include "scalar.h"

namespace dtx::kernels {

template <class Real>
struct Precision;

template <>
struct Precision<float> {
  using Bits = uint32_t;
  static constexpr int kFractionBits = 23, kBias = 127, kLogTerms = 5, kTrigTerms = 5;
  static constexpr Bits kRootHalf = 0x3f3504f3;
};

template <>
struct Precision<double> {
  using Bits = uint64_t;
  static constexpr int kFractionBits = 52, kBias = 1023, kLogTerms = 11, kTrigTerms = 9;
  static constexpr Bits kRootHalf = 0x3fe6a09e667f3bcd;
};

// Taylor coefficients, by the power of the argument's square.
template <int k>
constexpr double kFactorial = k * kFactorial<k - 1>;
template <>
inline constexpr double kFactorial<0> = 1;

struct LogSeries {
  template <int k>
  static constexpr double kTerm = -4.0 / (2 * k + 1);
};

template <int kFirstPower>
struct TrigSeries {
  template <int k>
  static constexpr double kTerm = (k % 2 ? -1 : 1) / kFactorial<2 * k + kFirstPower>;
};

template <class Series, int kTerms, int k = 0, class Real>
DTX_INLINE Real horner(Real square) {
  constexpr Real term = Real(Series::template kTerm<k>);
  if constexpr (k + 1 == kTerms) {
    return term;
  } else {
    return fused(horner<Series, kTerms, k + 1>(square), square, term);
  }
}

// -2 ln u, for a normal number u in (0, 1].
template <class Real>
DTX_INLINE Real minus_two_log(Real u) {
  using P = Precision<Real>;
  using Bits = typename P::Bits;
  constexpr Bits kOne = Bits{P::kBias} << P::kFractionBits;
  constexpr Bits kFraction = (Bits{1} << P::kFractionBits) - 1;
  // u = m / 2^halvings, with m between sqrt(1/2) and sqrt(2).
  const Bits shifted = bit_cast<Bits>(u) + (kOne - P::kRootHalf);
  const int32_t halvings = P::kBias - int32_t(shifted >> P::kFractionBits);
  const Real m = bit_cast<Real>(Bits((shifted & kFraction) + P::kRootHalf));
  const Real s = (m - 1) / (m + 1);
  return fused(Real(halvings), Real(1.3862943611198906),
               s * horner<LogSeries, P::kLogTerms>(s * s));
}

// The cosine and sine of quarters * pi / 2 + x, for |x| <= pi / 4.
template <class Real>
DTX_INLINE void cos_sin(uint32_t quarters, Real x, Real* out) {
  using Bits = typename Precision<Real>::Bits;
  constexpr int kTerms = Precision<Real>::kTrigTerms, kSign = 8 * sizeof(Bits) - 1;
  const Bits cos = bit_cast<Bits>(horner<TrigSeries<0>, kTerms>(x * x));
  const Bits sin = bit_cast<Bits>(x * horner<TrigSeries<1>, kTerms>(x * x));
  const Bits swap = (cos ^ sin) & (Bits{0} - (quarters & 1));
  out[0] = bit_cast<Real>(Bits(cos ^ swap ^ (Bits((quarters + 1) >> 1) << kSign)));
  out[1] = bit_cast<Real>(Bits(sin ^ swap ^ (Bits(quarters >> 1) << kSign)));
}

}  // namespace dtx::kernels

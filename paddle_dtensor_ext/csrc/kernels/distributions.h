// The random streams, which docs/random.md specifies. They are a format: never change their bits.
//
// A distribution's `draw` turns kWords Philox words into kValues values, without branches, so that
// a loop over it vectorises. Where kRejects is set, `draw` may leave a mark that `is_rejected`
// recognises, and `redraw` then gives that element from counters of its own.
#pragma once

#include "elementary.h"
#include "philox.h"

namespace dtx::kernels {

// At least one attempt in four succeeds, so all of them fail with a chance below 2^-100.
constexpr uint64_t kMaxAttempts = 256;

// How many consecutive elements come from one Philox block.
template <class Distribution>
constexpr int kPerBlock = 4 / Distribution::kWords * Distribution::kValues;

// A number in [0, 1) from one word for float, or from two for double.
template <class Real>
DTX_INLINE Real unit(const uint32_t* words) {
  if constexpr (std::is_same_v<Real, float>) {
    return float(int32_t(words[0] >> 8)) * 0x1p-24f;
  } else {
    return fused(double(int32_t(words[0] >> 5)), 0x1p-27, double(int32_t(words[1] >> 6)) * 0x1p-53);
  }
}

// A number in (0, 1], for taking logarithms.
DTX_INLINE double positive_unit(const uint32_t* words) { return unit<double>(words) + 0x1p-53; }

// Two standard normals by the Box-Muller transform: of two words for float, of four for double.
template <class Real>
DTX_INLINE void normal_pair(const uint32_t* words, Real* out) {
  constexpr bool kSingle = std::is_same_v<Real, float>;
  // The angle's top word, as whole quarter turns and a signed rest.
  const uint32_t turn = words[kSingle ? 1 : 2];
  const uint32_t quarters = (turn + (1u << 29)) >> 30;
  const int32_t rest = int32_t(turn << 2);
  Real u, x;
  if constexpr (kSingle) {
    // The angle's unused low byte extends u, and with it the tails, to 7.4 standard deviations.
    const float fine = fused(float(int32_t(turn & 0xff)), 0x1p-39f, 0x1p-40f);
    u = fused(float(int32_t(words[0] >> 1)), 0x1p-31f, fine);
    x = float((rest >> 9) | 1) * float(3.141592653589793 * 0x1p-24);
  } else {
    u = positive_unit(words);
    const double fine = double(int32_t(words[3] >> 10 | 1));
    x = fused(double(rest), 0x1p20, fine) * (3.141592653589793 * 0x1p-53);
  }
  const Real radius = root(minus_two_log(u));
  Real direction[2];
  cos_sin(quarters, x, direction);
  out[0] = radius * direction[0];
  out[1] = radius * direction[1];
}

template <class Real>
struct Uniform {
  using Value = Real;
  static constexpr int kWords = sizeof(Real) / 4, kValues = 1;
  static constexpr bool kRejects = false;

  Real low, width;
  Real least, most;  // The element type holds these exactly, so its rounding stays between them.

  DTX_INLINE void draw(const uint32_t* words, Real* out) const {
    *out = clamp(fused(unit<Real>(words), width, low), least, most);
  }
};

template <class Real>
struct Normal {
  using Value = Real;
  static constexpr int kWords = sizeof(Real) / 2, kValues = 2;
  static constexpr bool kRejects = false;

  Real mean, deviation;

  DTX_INLINE void draw(const uint32_t* words, Real* out) const {
    Real z[2];
    normal_pair(words, z);
    out[0] = fused(z[0], deviation, mean);
    out[1] = fused(z[1], deviation, mean);
  }
};

// A standard normal within [low, high], where low + high >= 0. The proposal suits the interval,
// so narrow ones and far tails take as few attempts as wide ones.
DTX_INLINE double normal_between(double low, double high, uint64_t key, uint64_t index) {
  const double peak = larger(low, 0.0);
  const bool flat = (high - peak) * (high + peak) <= 4;
  for (uint64_t attempt = 1; attempt <= kMaxAttempts; ++attempt) {
    const Words words = philox(key, index, attempt);
    if (flat) {
      const double z = fused(unit<double>(words.at), high - low, low);
      if ((z - peak) * (z + peak) <= minus_two_log(positive_unit(words.at + 2))) return z;
    } else if (low >= 0.5) {
      const double z = root(fused(low, low, minus_two_log(positive_unit(words.at))));
      if (unit<double>(words.at + 2) * z <= low && z <= high) return z;
    } else {
      double z[2];
      normal_pair(words.at, z);
      if (low <= z[0] && z[0] <= high) return z[0];
    }
  }
  return peak;
}

template <class Real>
struct TruncatedNormal {
  using Value = Real;
  static constexpr int kWords = sizeof(Real) / 2, kValues = 2;
  static constexpr bool kRejects = true;

  Real mean, deviation;
  Real least, most;  // As in Uniform.
  double low, high;  // In standard deviations from the mean.

  DTX_INLINE Real scaled(Real z) const { return clamp(fused(z, deviation, mean), least, most); }

  DTX_INLINE Real checked(Real z) const {
    const Real value = scaled(z);
    return ((Real(low) <= z) & (z <= Real(high))) ? value : Real(NAN);
  }

  DTX_INLINE void draw(const uint32_t* words, Real* out) const {
    Real z[2];
    normal_pair(words, z);
    out[0] = checked(z[0]);
    out[1] = checked(z[1]);
  }

  DTX_INLINE bool is_rejected(Real value) const { return value != value; }

  DTX_INLINE Real redraw(uint64_t key, uint64_t index) const {
    const bool mirrored = high < -low;
    const double z = normal_between(mirrored ? -high : low, mirrored ? -low : high, key, index);
    return scaled(Real(mirrored ? -z : z));
  }
};

// Lemire's method: the high half of a 128-bit product, unless the low half marks a surplus draw.
struct Integers {
  using Value = int64_t;
  static constexpr int kWords = 2, kValues = 1;
  static constexpr bool kRejects = true;

  uint64_t low, count;
  uint64_t surplus;  // 2^64 mod count

  DTX_INLINE void draw(const uint32_t* words, int64_t* out) const {
    const uint64_t bits = uint64_t{words[0]} << 32 | words[1];
#ifdef __CUDA_ARCH__
    const uint64_t offset = __umul64hi(bits, count);
#else
    const uint64_t offset = uint64_t(static_cast<__uint128_t>(bits) * count >> 64);
#endif
    *out = int64_t(low + (bits * count < surplus ? count : offset));
  }

  DTX_INLINE bool is_rejected(int64_t value) const { return uint64_t(value) == low + count; }

  DTX_INLINE int64_t redraw(uint64_t key, uint64_t index) const {
    for (uint64_t attempt = 1; attempt <= kMaxAttempts; ++attempt) {
      int64_t value;
      draw(philox(key, index, attempt).at, &value);
      if (!is_rejected(value)) return value;
    }
    return int64_t(low);
  }
};

}  // namespace dtx::kernels

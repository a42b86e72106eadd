// Scalar operations that give the same bits on every CPU and under CUDA.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>

// Always inlined: an out-of-line copy compiled for AVX-512 could be linked into another path.
#ifdef __CUDACC__
#define DTX_INLINE __host__ __device__ __forceinline__
#else
#define DTX_INLINE inline __attribute__((always_inline))
#endif

namespace dtx::kernels {

struct Float16 {
  uint16_t bits;
};

struct Bfloat16 {
  uint16_t bits;
};

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, Bfloat16>;

// The type in which values of an element type are computed.
template <class Element>
using Computed = std::conditional_t<kIsHalf<Element>, float, Element>;

template <class To, class From>
DTX_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

DTX_INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
DTX_INLINE double fused(double a, double b, double c) { return fma(a, b, c); }
DTX_INLINE float root(float x) { return sqrtf(x); }
DTX_INLINE double root(double x) { return sqrt(x); }

template <class T>
DTX_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
DTX_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
DTX_INLINE T clamp(T x, T least, T most) {
  return smaller(larger(x, least), most);
}

// An element as the value that is computed with, which is exact.
template <class Element>
DTX_INLINE Computed<Element> widen(Element x) {
  if constexpr (std::is_same_v<Element, Bfloat16>) {
    return bit_cast<float>(uint32_t{x.bits} << 16);
  } else if constexpr (std::is_same_v<Element, Float16>) {
#ifdef __CUDA_ARCH__
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
    return wide;
#else
    const uint32_t size = x.bits & 0x7fffu, sign = uint32_t{x.bits} >> 15 << 31;
    const uint32_t normal = (size << 13) + ((size < 0x7c00u ? 112u : 224u) << 23);
    const uint32_t tiny = bit_cast<uint32_t>(float(int32_t(size)) * 0x1p-24f);
    return bit_cast<float>((size < 0x400u ? tiny : normal) | sign);
#endif
  } else {
    return x;
  }
}

// Drops the low bits of `x`, rounding to nearest and ties to even.
DTX_INLINE uint32_t round_off(uint32_t x, int bits) {
  return (x + ((1u << (bits - 1)) - 1) + ((x >> bits) & 1)) >> bits;
}

// A computed value as an element. Half types round to nearest even, without branches.
template <class Element, class Value>
DTX_INLINE Element narrow(Value value) {
  if constexpr (std::is_same_v<Element, Bfloat16>) {
    const float x = static_cast<float>(value);
    return {static_cast<uint16_t>(x == x ? round_off(bit_cast<uint32_t>(x), 16) : 0x7fc0u)};
  } else if constexpr (std::is_same_v<Element, Float16>) {
    const uint32_t bits = bit_cast<uint32_t>(static_cast<float>(value));
    const uint32_t size = bits & 0x7fffffffu;
#ifdef __CUDA_ARCH__
    uint16_t number;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(number) : "f"(bit_cast<float>(size)));
#else
    const uint32_t normal = smaller(round_off(size - (112u << 23), 13), 0x7c00u);
    // Floats just above 0.5 are spaced like float16's subnormals, so this addition rounds for us.
    const uint32_t tiny = bit_cast<uint32_t>(bit_cast<float>(size) + 0.5f) - 0x3f000000u;
    const uint32_t number = size < (113u << 23) ? tiny : normal;
#endif
    return {static_cast<uint16_t>((size > 0x7f800000u ? 0x7e00u : number) | (bits >> 31 << 15))};
  } else {
    return static_cast<Element>(value);
  }
}

}  // namespace dtx::kernels

// Compiled for AVX-512 F, BW, DQ and VL, and called only where the CPU has them.
#ifdef DTX_EMULATE_AVX512  // Lets tools/check_kernels.sh run this file on any x86-64 CPU.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#else
#include <immintrin.h>
#endif

#include "batch.h"

namespace dtx::kernels {
namespace {

struct Lanes {
  using Vector = uint64_t __attribute__((vector_size(64)));
  static constexpr int kChains = 4;

  static DTX_INLINE Vector multiply(Vector a, Vector b) {
    return Vector(_mm512_mul_epu32(__m512i(a), __m512i(b)));
  }

  static DTX_INLINE void store(Vector c0, Vector c1, Vector c2, Vector c3, uint32_t* words) {
    const __m512i front = _mm512_mask_blend_epi32(0xaaaa, __m512i(c0), __m512i(c1 << 32));
    const __m512i back = _mm512_mask_blend_epi32(0xaaaa, __m512i(c2), __m512i(c3 << 32));
    const Vector order = {0, 8, 1, 9, 2, 10, 3, 11};
    _mm512_storeu_si512(words, _mm512_permutex2var_epi64(front, __m512i(order), back));
    _mm512_storeu_si512(words + 16, _mm512_permutex2var_epi64(front, __m512i(order + 4), back));
  }
};

}  // namespace

const CpuPath kAvx512Path = Batch<Lanes>::kPath;

}  // namespace dtx::kernels

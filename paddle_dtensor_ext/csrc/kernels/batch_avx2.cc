// Compiled with -mavx2 -mfma, and called only where the CPU has both.
#include <immintrin.h>

#include "batch.h"

namespace dtx::kernels {
namespace {

struct Lanes {
  using Vector = uint64_t __attribute__((vector_size(32)));
  static constexpr int kChains = 4;

  static DTX_INLINE Vector multiply(Vector a, Vector b) {
    return Vector(_mm256_mul_epu32(__m256i(a), __m256i(b)));
  }

  static DTX_INLINE void store(Vector c0, Vector c1, Vector c2, Vector c3, uint32_t* words) {
    const __m256i front = _mm256_blend_epi32(__m256i(c0), __m256i(c1 << 32), 0xaa);
    const __m256i back = _mm256_blend_epi32(__m256i(c2), __m256i(c3 << 32), 0xaa);
    const __m256i even = _mm256_unpacklo_epi64(front, back);
    const __m256i odd = _mm256_unpackhi_epi64(front, back);
    __m256i* out = reinterpret_cast<__m256i*>(words);
    _mm256_store_si256(out, _mm256_permute2x128_si256(even, odd, 0x20));
    _mm256_store_si256(out + 1, _mm256_permute2x128_si256(even, odd, 0x31));
  }
};

}  // namespace

const CpuPath kAvx2Path = Batch<Lanes>::kPath;

}  // namespace dtx::kernels

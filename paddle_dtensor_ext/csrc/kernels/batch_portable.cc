#include "batch.h"

namespace dtx::kernels {
namespace {

struct Lanes {
  using Vector = uint64_t;
  static constexpr int kChains = 2;

  static DTX_INLINE Vector multiply(Vector a, Vector b) { return (a & 0xffffffff) * b; }

  static DTX_INLINE void store(Vector c0, Vector c1, Vector c2, Vector c3, uint32_t* words) {
    words[0] = uint32_t(c0);
    words[1] = uint32_t(c1);
    words[2] = uint32_t(c2);
    words[3] = uint32_t(c3);
  }
};

}  // namespace

const CpuPath kPortablePath = Batch<Lanes>::kPath;

}  // namespace dtx::kernels

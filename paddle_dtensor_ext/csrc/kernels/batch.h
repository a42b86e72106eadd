// The hot loops of the CPU's random fills. Each batch_*.cc compiles them for one instruction set.
#pragma once

#include "distributions.h"

namespace dtx::kernels {

constexpr int kBatchBlocks = 256;  // Small enough that a batch stays in the first-level cache.
constexpr int kBlockGroup = 32;    // Lists of blocks are padded to a multiple of this.

// Writes the elements of `count` Philox blocks, whose numbers need not be consecutive.
template <class Distribution>
struct Sampler {
  void (*sample)(const Distribution&, uint64_t key, const uint64_t* blocks, int count,
                 typename Distribution::Value* out);
};

template <class Element, class Value>
struct Narrower {
  void (*narrow)(const Value* values, int count, Element* out);
};

struct CpuPath : Sampler<Uniform<float>>,
                 Sampler<Uniform<double>>,
                 Sampler<Normal<float>>,
                 Sampler<Normal<double>>,
                 Sampler<TruncatedNormal<float>>,
                 Sampler<TruncatedNormal<double>>,
                 Sampler<Integers>,
                 Narrower<Float16, float>,
                 Narrower<Bfloat16, float>,
                 Narrower<int32_t, int64_t> {};

extern const CpuPath kPortablePath, kAvx2Path, kAvx512Path;

// `Lanes::Vector` holds kWidth 64-bit lanes. A lane's low half is one word of a Philox state; its
// high half is never read, which spares a shuffle per product.
template <class Lanes>
struct Batch {
  using Vector = typename Lanes::Vector;
  static constexpr int kWidth = sizeof(Vector) / 8;
  static constexpr int kChains = Lanes::kChains;  // Independent states hide the multiply's latency.
  static_assert(kBlockGroup % (kWidth * kChains) == 0);

  __attribute__((noinline)) static void philox_blocks(uint64_t key, const uint64_t* blocks,
                                                      int count, uint32_t* words) {
    Vector keys[kPhiloxRounds][2];
    for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
      keys[round][0] = Vector{} + uint64_t{uint32_t(key) + round * kPhiloxKeyStep0};
      keys[round][1] = Vector{} + uint64_t{uint32_t(key >> 32) + round * kPhiloxKeyStep1};
    }
    const Vector factor0 = Vector{} + uint64_t{kPhiloxFactor0};
    const Vector factor1 = Vector{} + uint64_t{kPhiloxFactor1};
    for (int first = 0; first < count; first += kWidth * kChains) {
      Vector c0[kChains], c1[kChains], c2[kChains], c3[kChains];
      for (int n = 0; n < kChains; ++n) {
        // The first round, in which the counter's upper two words are zero.
        Vector block;
        memcpy(&block, blocks + first + n * kWidth, sizeof block);
        c3[n] = Lanes::multiply(block, factor0);
        c2[n] = (c3[n] >> 32) ^ keys[0][1];
        c1[n] = Vector{};
        c0[n] = (block >> 32) ^ keys[0][0];
      }
#pragma GCC unroll 9
      for (int round = 1; round < kPhiloxRounds; ++round) {
        for (int n = 0; n < kChains; ++n) {
          const Vector p0 = Lanes::multiply(c0[n], factor0), p1 = Lanes::multiply(c2[n], factor1);
          c0[n] = (p1 >> 32) ^ (c1[n] ^ keys[round][0]);
          c2[n] = (p0 >> 32) ^ (c3[n] ^ keys[round][1]);
          c1[n] = p1;
          c3[n] = p0;
        }
      }
      for (int n = 0; n < kChains; ++n) {
        Lanes::store(c0[n], c1[n], c2[n], c3[n], words + 4 * (first + n * kWidth));
      }
    }
  }

  template <class Distribution, class Value = typename Distribution::Value>
  static void sample(const Distribution& given, uint64_t key, const uint64_t* blocks, int count,
                     Value* __restrict out) {
    const Distribution distribution = given;
    alignas(64) uint32_t words[4 * kBatchBlocks];
    philox_blocks(key, blocks, count, words);
    const int draws = count * (4 / Distribution::kWords);
    for (int n = 0; n < draws; ++n) {
      distribution.draw(words + n * Distribution::kWords, out + n * Distribution::kValues);
    }
    if constexpr (Distribution::kRejects) redraw_rejected(distribution, key, blocks, count, out);
  }

  template <class Distribution, class Value>
  static void redraw_rejected(const Distribution& distribution, uint64_t key,
                              const uint64_t* blocks, int count, Value* out) {
    constexpr int kPer = kPerBlock<Distribution>;
    int rejections = 0;
    for (int n = 0; n < count * kPer; ++n) rejections += distribution.is_rejected(out[n]);
    // Listing them first keeps an unpredictable branch out of the scan.
    int rejected[kPer * kBatchBlocks];
    for (int n = 0, found = 0; found < rejections; ++n) {
      rejected[found] = n;
      found += distribution.is_rejected(out[n]);
    }
    for (int r = 0; r < rejections; ++r) {
      const int n = rejected[r];
      out[n] = distribution.redraw(key, blocks[n / kPer] * kPer + n % kPer);
    }
  }

  template <class Element, class Value>
  static void narrow_all(const Value* values, int count, Element* __restrict out) {
    for (int n = 0; n < count; ++n) out[n] = narrow<Element>(values[n]);
  }

  // A constant, so that loading the library runs none of this instruction set's code.
  static constexpr CpuPath kPath = {{sample<Uniform<float>>},
                                    {sample<Uniform<double>>},
                                    {sample<Normal<float>>},
                                    {sample<Normal<double>>},
                                    {sample<TruncatedNormal<float>>},
                                    {sample<TruncatedNormal<double>>},
                                    {sample<Integers>},
                                    {narrow_all<Float16, float>},
                                    {narrow_all<Bfloat16, float>},
                                    {narrow_all<int32_t, int64_t>}};
};

}  // namespace dtx::kernels

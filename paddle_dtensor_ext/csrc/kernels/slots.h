// The work of one GPU thread. It is plain C++, so that the CPU can check it.
//
// A slot is the part of one run that lies in one group of kSlotSize consecutive indices, which for
// a random fill is one Philox block.
#pragma once

#include "request.h"

namespace dtx::kernels {

template <class Formula>
constexpr int slot_size() {
  if constexpr (kIsRandom<Formula>) {
    return kPerBlock<Formula>;
  } else {
    return 4;
  }
}

template <class Formula>
constexpr int kSlotSize = slot_size<Formula>();

// Enough for a run that starts anywhere in a group; the last may then be empty.
template <class Formula>
uint64_t slots_per_run(const Runs& runs) {
  constexpr int kSize = kSlotSize<Formula>;
  uint64_t offsets = runs.first;
  for (int dim = 0; dim < runs.dims; ++dim) offsets |= runs.strides[dim];
  return (runs.length + (offsets % kSize ? 2 : 1) * (kSize - 1)) / kSize;
}

template <class Element, int kSize>
struct alignas(sizeof(Element) * kSize < 16 ? sizeof(Element) * kSize : 16) Packet {
  Element at[kSize];
};

template <class Element, class Formula>
DTX_INLINE void fill_slot(const Formula& formula, const Runs& runs, uint64_t key, uint64_t per_run,
                          uint64_t slot, Element* out) {
  constexpr int kSize = kSlotSize<Formula>;
  const uint64_t run = runs.count == 1 ? 0 : slot / per_run;
  const uint64_t start = runs.start(run), group = start / kSize + (slot - run * per_run);
  const uint64_t first = group * kSize;
  // Indices before the run's start wrap around, and so fail this test too.
  const auto wanted = [&](int n) { return first + n - start < runs.length; };

  typename Formula::Value values[kSize] = {};
  if constexpr (kIsRandom<Formula>) {
    const Words words = philox(key, group, 0);
    for (int n = 0; n < 4 / Formula::kWords; ++n) {
      formula.draw(words.at + n * Formula::kWords, values + n * Formula::kValues);
    }
    if constexpr (Formula::kRejects) {
      for (int n = 0; n < kSize; ++n) {
        if (formula.is_rejected(values[n])) values[n] = formula.redraw(key, first + n);
      }
    }
  } else {
    for (int n = 0; n < kSize; ++n) {
      if (wanted(n)) values[n] = formula.at(first + n);
    }
  }

  using Whole = Packet<Element, kSize>;
  Whole packet;
  for (int n = 0; n < kSize; ++n) packet.at[n] = narrow<Element>(values[n]);
  const uint64_t position = run * runs.length + first - start;
  if (wanted(0) && wanted(kSize - 1) &&
      reinterpret_cast<uintptr_t>(out + position) % alignof(Whole) == 0) {
    *reinterpret_cast<Whole*>(out + position) = packet;  // One wide store.
  } else {
    for (int n = 0; n < kSize; ++n) {
      if (wanted(n)) out[position + n] = packet.at[n];
    }
  }
}

}  // namespace dtx::kernels

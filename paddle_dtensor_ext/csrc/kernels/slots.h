// The work of one GPU thread. It is plain C++, so that the CPU can check it.
//
// A slot is the part of one run that lies in one group of kSlotSize consecutive indices, which for
// a random fill is one Philox block.
#pragma once

#include "dropout.h"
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
template <int kSize>
uint64_t slots_per_run(const Runs& runs) {
  uint64_t offsets = runs.first;
  for (int dim = 0; dim < runs.dims; ++dim) offsets |= runs.strides[dim];
  return (runs.length + (offsets % kSize ? 2 : 1) * (kSize - 1)) / kSize;
}

template <class Element, int kSize>
struct alignas(sizeof(Element) * kSize < 16 ? sizeof(Element) * kSize : 16) Packet {
  Element at[kSize];
};

template <int kSize>
struct Slot {
  DTX_INLINE Slot(const Runs& runs, uint64_t per_run, uint64_t slot) : length(runs.length) {
    const uint64_t run = runs.count == 1 ? 0 : slot / per_run;
    start = runs.start(run);
    group = start / kSize + (slot - run * per_run);
    first = group * kSize;
    position = run * length + first - start;
  }

  // Indices before the run's start wrap around, and so fail this test too.
  DTX_INLINE bool has(int n) const { return first + n - start < length; }

  // Whether one wide access reaches all of the slot in a box that starts at `box`.
  template <class Element>
  DTX_INLINE bool is_packet(const Element* box) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(box) + position * sizeof(Element);
    return has(0) && has(kSize - 1) && address % alignof(Packet<Element, kSize>) == 0;
  }

  template <class Element>
  DTX_INLINE Packet<Element, kSize> load(const Element* box) const {
    if (is_packet(box)) return *reinterpret_cast<const Packet<Element, kSize>*>(box + position);
    Packet<Element, kSize> packet = {};
    for (int n = 0; n < kSize; ++n) {
      if (has(n)) packet.at[n] = box[position + n];
    }
    return packet;
  }

  template <class Element>
  DTX_INLINE void store(const Packet<Element, kSize>& packet, Element* box) const {
    if (is_packet(box)) {
      *reinterpret_cast<Packet<Element, kSize>*>(box + position) = packet;
    } else {
      for (int n = 0; n < kSize; ++n) {
        if (has(n)) box[position + n] = packet.at[n];
      }
    }
  }

  uint64_t length, start;  // Of the run.
  uint64_t group, first;   // In the whole tensor.
  uint64_t position;       // Of `first`, in the box.
};

template <class Element, class Formula>
DTX_INLINE void fill_slot(const Formula& formula, const Runs& runs, uint64_t key, uint64_t per_run,
                          uint64_t number, Element* out) {
  constexpr int kSize = kSlotSize<Formula>;
  const Slot<kSize> slot(runs, per_run, number);
  typename Formula::Value values[kSize] = {};
  if constexpr (kIsRandom<Formula>) {
    const Words words = philox(key, slot.group, 0);
    for (int n = 0; n < 4 / Formula::kWords; ++n) {
      formula.draw(words.at + n * Formula::kWords, values + n * Formula::kValues);
    }
    if constexpr (Formula::kRejects) {
      for (int n = 0; n < kSize; ++n) {
        if (formula.is_rejected(values[n])) values[n] = formula.redraw(key, slot.first + n);
      }
    }
  } else {
    for (int n = 0; n < kSize; ++n) {
      if (slot.has(n)) values[n] = formula.at(slot.first + n);
    }
  }

  Packet<Element, kSize> packet;
  for (int n = 0; n < kSize; ++n) packet.at[n] = narrow<Element>(values[n]);
  slot.store(packet, out);
}

// Whole Philox blocks, and at least the 16 bytes of a GPU's widest access.
template <class Element>
constexpr int kDropoutSlotSize = kIsHalf<Element> ? 8 : 4;

template <class Element>
DTX_INLINE void dropout_slot(const Dropout<Element>& dropout, const Runs& runs, uint64_t key,
                             uint64_t per_run, uint64_t number, const Element* in, Element* out) {
  constexpr int kSize = kDropoutSlotSize<Element>;
  const Slot<kSize> slot(runs, per_run, number);
  Packet<Element, kSize> packet = slot.load(in);
  for (int block = 0; block < kSize / 4; ++block) {
    const Words words = philox(key, slot.first / 4 + block, 0);
    for (int n = 0; n < 4; ++n) {
      Element& element = packet.at[4 * block + n];
      element = dropout.apply(element, dropout.keeps_word(words.at[n]));
    }
  }
  slot.store(packet, out);
}

}  // namespace dtx::kernels

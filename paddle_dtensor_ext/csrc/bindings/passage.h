// The autograd nodes between a DistTensor and its dense piece. See private_abi/crossing_nodes.cc.
#pragma once

#include "bindings/layouts.h"

namespace dtx {

// How a gradient crosses back. ops/crossing.py makes these.
struct Passage {
  // Whether the forward went from the DistTensor to the piece.
  bool enters;
  // Called with the gradient or None, whether to record, and `retained`.
  py::object backward;
  // Is given an exception of `backward`, of which Paddle keeps only the text.
  py::object report;
  // The layout in which the gradient only needs its label put on or taken off, if there is one.
  std::shared_ptr<const Spec> plain;
  // Unless 0, entries of one tensor with the same number share a node, where their gradients add
  // up.
  uintptr_t sharing;
  // Dropped by a backward that does not retain the graph.
  py::object retained;
};

// Puts `result`, a new tensor, into the graph behind `argument`. `passage` holds a Passage.
void Cross(py::handle argument, py::handle result, py::handle passage, Passage& held);

// Whether it is a leaf that no live node enters by this passage yet.
bool IsUnenteredLeaf(py::handle tensor, const Passage& passage);

}  // namespace dtx

// A route of ops/on_pieces.py that has run once, and from then on runs here.
#pragma once

#include "bindings/common.h"
#include "paddle/utils/small_vector.h"

namespace dtx {

// A call's tensors, in order. The call's arguments keep them alive.
using Operands = paddle::small_vector<PyObject*, 8>;

// The result of the call. `shortcut` is the route's.
py::object TakeShortcut(py::handle shortcut, py::handle route, const Operands& operands,
                        PyObject* arguments, PyObject* keywords);

}  // namespace dtx

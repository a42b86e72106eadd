// The gate that every operator passes. private_abi/entry_points.cc puts it in front of Paddle's.
#pragma once

#include "bindings/common.h"

namespace dtx {

// Whether a call with this argument must take a route. It is on the path of every dense call.
bool NeedsRoute(PyObject* argument);

// The call's result as a new reference, or null with Python's error set. `keywords` may be null.
PyObject* TakeRoute(PyObject* op, PyObject* arguments, PyObject* keywords);

// Whether a random operator on dense tensors is called inside a mapped function, and that call.
bool IsInsideMap();
PyObject* DrawInside(PyObject* op, PyObject* arguments, PyObject* keywords);

}  // namespace dtx

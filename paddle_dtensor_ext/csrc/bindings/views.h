// Which DistTensors are views of which. eager/views.py keeps them in step.
#pragma once

#include "bindings/common.h"

namespace dtx {

// `link` says how `view`, a new tensor, was made from `base`. The record lasts as long as any
// tensor over the view's DistTensor, detached ones included.
void RecordView(py::handle view, py::handle base, py::object link);

// Whether it is a view or has one.
bool IsLinked(py::handle tensor);

}  // namespace dtx

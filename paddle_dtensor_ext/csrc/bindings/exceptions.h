// Seeing the exception of a Python function whose caller, in Paddle, keeps only its text.
#pragma once

#include "bindings/common.h"
#include "paddle/phi/core/enforce.h"

namespace dtx {

// Hands `report` the exception, with its traceback.
inline void Report(py::error_already_set& error, py::handle report) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  report(error.value());
}

// For a node's backward, which Paddle's engine calls.
template <typename... Arguments>
py::object CallReported(py::handle function, py::handle report, Arguments&&... arguments) {
  try {
    return function(std::forward<Arguments>(arguments)...);
  } catch (py::error_already_set& error) {
    Report(error, report);
    // Paddle aborts the process on any exception but its own.
    PADDLE_THROW(phi::errors::External("%s", error.what()));
  }
}

}  // namespace dtx

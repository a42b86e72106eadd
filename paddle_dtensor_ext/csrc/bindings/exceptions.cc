#include "bindings/exceptions.h"

namespace dtx {
namespace {

// Native, since a pending signal raises as a Python function is entered, before any `try` in it.
// The result binds `self` when it stands in a class.
py::object Reporting(py::object function, py::object report) {
  const py::cpp_function wrapper([function, report](const py::args& arguments) -> py::object {
    try {
      return function(*arguments);
    } catch (py::error_already_set& error) {
      Report(error, report);
      throw;
    }
  });
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(wrapper.ptr()));
}

}  // namespace

void BindExceptions(py::module_& module) { module.def("reporting", &Reporting); }

}  // namespace dtx

// Replacing a function in every module that imported it. A dozen such searches precede the first
// call. This one only reads, where Python's would copy, in a forked rank, a page for each module.
#include "bindings/common.h"

namespace dtx {

void BindRebinding(py::module_& module) {
  module.def("rebind_in_modules", [](const py::str& name, py::handle old, py::handle replacement) {
    PyObject* each;
    for (Py_ssize_t at = 0; PyDict_Next(PyImport_GetModuleDict(), &at, nullptr, &each);) {
      // Through the dict, since an attribute would wake a lazily loaded module.
      PyObject* names = PyModule_Check(each) ? PyModule_GetDict(each) : nullptr;
      if (names && PyDict_GetItem(names, name.ptr()) == old.ptr()) {
        py::handle{names}[name] = replacement;
      }
    }
  });
}

}  // namespace dtx

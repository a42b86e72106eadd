// Putting the gate in front of Paddle's compiled functions and methods.
//
// They are changed in place, so every reference that anyone holds leads through the gate, and their
// identity, hash and pickle stay as they were.
#include <array>
#include <utility>

#include "bindings/gate.h"

namespace dtx {
namespace {

PyObject* CallDefinition(const PyMethodDef& definition, PyObject* self, PyObject* arguments,
                         PyObject* keywords) {
  if (!(definition.ml_flags & METH_KEYWORDS)) return definition.ml_meth(self, arguments);
  const auto erased = reinterpret_cast<void (*)()>(definition.ml_meth);
  return reinterpret_cast<PyCFunctionWithKeywords>(erased)(self, arguments, keywords);
}

// CPython leaves the vectorcall slot of a function that takes a tuple empty, and tries it first.
template <bool kDraws>
PyObject* GatedFunction(PyObject* function, PyObject* const* items, size_t flagged_count,
                        PyObject* names) {
  const Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
  const Py_ssize_t named = names ? PyTuple_GET_SIZE(names) : 0;
  const auto arguments = py::reinterpret_steal<py::object>(PyTuple_New(count));
  const auto keywords = py::reinterpret_steal<py::object>(named ? PyDict_New() : nullptr);
  if (!arguments || (named && !keywords)) return nullptr;
  bool routed = false;
  for (Py_ssize_t index = 0; index < count + named; ++index) {
    PyObject* item = items[index];
    routed = routed || NeedsRoute(item);
    if (index < count) {
      PyTuple_SET_ITEM(arguments.ptr(), index, Py_NewRef(item));
    } else if (PyDict_SetItem(keywords.ptr(), PyTuple_GET_ITEM(names, index - count), item) < 0) {
      return nullptr;
    }
  }
  if (routed) return TakeRoute(function, arguments.ptr(), keywords.ptr());
  if (kDraws && IsInsideMap()) return DrawInside(function, arguments.ptr(), keywords.ptr());
  const auto* stock = reinterpret_cast<PyCFunctionObject*>(function);
  return CallDefinition(*stock->m_ml, stock->m_self, arguments.ptr(), keywords.ptr());
}

// A method is reached through its definition, bound or not, and is not told which one it is. So
// each gets a function of its own.
constexpr size_t kMaxMethods = 96;

struct GatedMethod {
  PyObject* descriptor = nullptr;
  PyMethodDef stock;
};
std::array<GatedMethod, kMaxMethods> gated_methods;

[[gnu::noinline]] PyObject* CallMethod(const GatedMethod& method, PyObject* self,
                                       PyObject* arguments, PyObject* keywords) {
  if (!(method.stock.ml_flags & METH_KEYWORDS)) keywords = nullptr;
  const Py_ssize_t count = arguments ? PyTuple_GET_SIZE(arguments) : 0;
  bool routed = NeedsRoute(self);
  for (Py_ssize_t index = 0; index < count; ++index) {
    routed = routed || NeedsRoute(PyTuple_GET_ITEM(arguments, index));
  }
  PyObject *name, *value;
  for (Py_ssize_t at = 0; keywords && PyDict_Next(keywords, &at, &name, &value);) {
    routed = routed || NeedsRoute(value);
  }
  if (!routed) return CallDefinition(method.stock, self, arguments, keywords);
  const auto all = py::reinterpret_steal<py::object>(PyTuple_New(count + 1));
  if (!all) return nullptr;
  for (Py_ssize_t index = 0; index <= count; ++index) {
    PyObject* item = index ? PyTuple_GET_ITEM(arguments, index - 1) : self;
    PyTuple_SET_ITEM(all.ptr(), index, Py_NewRef(item));
  }
  return TakeRoute(method.descriptor, all.ptr(), keywords);
}

template <size_t kIndex>
PyObject* MethodAt(PyObject* self, PyObject* arguments, PyObject* keywords) {
  return CallMethod(gated_methods[kIndex], self, arguments, keywords);
}

template <size_t... kIndices>
PyCFunction MethodFunction(size_t index, std::index_sequence<kIndices...>) {
  static constexpr PyCFunctionWithKeywords functions[] = {&MethodAt<kIndices>...};
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(functions[index]));
}

GatedMethod* FindMethod(PyObject* descriptor) {
  for (GatedMethod& method : gated_methods) {
    if (method.descriptor == descriptor) return &method;
  }
  return nullptr;
}

bool IsGated(py::handle op) {
  if (!PyCFunction_Check(op.ptr())) return FindMethod(op.ptr()) != nullptr;
  const vectorcallfunc call = reinterpret_cast<PyCFunctionObject*>(op.ptr())->vectorcall;
  return call == &GatedFunction<false> || call == &GatedFunction<true>;
}

// False for a function that takes its arguments in a way that no operator does.
bool SetGated(py::handle op, bool on, bool draws) {
  if (IsGated(op) == on) return true;
  if (PyCFunction_Check(op.ptr())) {
    auto* function = reinterpret_cast<PyCFunctionObject*>(op.ptr());
    if (!(function->m_ml->ml_flags & METH_VARARGS)) return false;
    function->vectorcall = !on ? nullptr : draws ? &GatedFunction<true> : &GatedFunction<false>;
    return true;
  }
  if (!Py_IS_TYPE(op.ptr(), &PyMethodDescr_Type)) return false;
  PyMethodDef& definition = *reinterpret_cast<PyMethodDescrObject*>(op.ptr())->d_method;
  GatedMethod* method = FindMethod(on ? nullptr : op.ptr());
  if (!method || !(definition.ml_flags & (METH_VARARGS | METH_NOARGS))) return false;
  if (on) {
    *method = {op.ptr(), definition};
    definition.ml_meth =
        MethodFunction(method - gated_methods.data(), std::make_index_sequence<kMaxMethods>());
  } else {
    definition.ml_meth = method->stock.ml_meth;
    method->descriptor = nullptr;
  }
  return true;
}

bool CallsTryVectorcall() {
  static PyMethodDef definition = {
      "probe", [](PyObject*, PyObject*) { return Py_NewRef(Py_False); }, METH_VARARGS, nullptr};
  const auto probe = py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr));
  vectorcallfunc& slot = reinterpret_cast<PyCFunctionObject*>(probe.ptr())->vectorcall;
  if (slot) return false;
  slot = [](PyObject*, PyObject* const*, size_t, PyObject*) { return Py_NewRef(Py_True); };
  return probe().cast<bool>();
}

}  // namespace

void BindEntryPoints(py::module_& module) {
  CheckAtLoad(module, "Python calls a builtin through its vectorcall slot", &CallsTryVectorcall);
  module.def("is_gated", &IsGated);
  module.def("set_gated", &SetGated);
}

}  // namespace dtx

// Finding and replacing the tensors among a call's arguments.
#pragma once

#include <utility>

#include "bindings/common.h"

namespace dtx {

// A list of tensors, or a slice in an index, is one level down. Nothing of Paddle's is further.
constexpr int kMaxDepth = 3;

// Set when the gate opens, and never released, since operators may run while Python ends.
inline PyTypeObject* tensor_type = nullptr;

inline bool IsTensor(PyObject* object) { return PyObject_TypeCheck(object, tensor_type); }
inline bool IsSequence(PyObject* object) { return PyTuple_Check(object) || PyList_Check(object); }

inline paddle::Tensor& TensorIn(PyObject* object) {
  return reinterpret_cast<paddle::pybind::TensorObject*>(object)->tensor;
}

inline bool IsDist(PyObject* tensor) {
  return TensorIn(tensor).impl() && TensorIn(tensor).is_dist_tensor();
}

// The items of a tuple, a list or a slice; none for anything else.
struct Items {
  explicit Items(PyObject* object) {
    if (IsSequence(object)) {
      first = PySequence_Fast_ITEMS(object);
      count = PySequence_Fast_GET_SIZE(object);
    } else if (PySlice_Check(object)) {
      first = &reinterpret_cast<PySliceObject*>(object)->start;
      count = 3;
    }
  }
  PyObject** begin() const { return first; }
  PyObject** end() const { return first + count; }

  PyObject** first = nullptr;
  Py_ssize_t count = 0;
};

template <typename Replace>
py::object Replaced(PyObject* object, int depth, Replace& replace) {
  if (IsTensor(object)) return replace(object);
  const Items items(object);
  if (!items.count || depth == kMaxDepth) return py::reinterpret_borrow<py::object>(object);
  py::tuple copy(items.count);
  bool changed = false;
  for (Py_ssize_t index = 0; index < items.count; ++index) {
    py::object item = Replaced(items.first[index], depth + 1, replace);
    changed = changed || item.ptr() != items.first[index];
    PyTuple_SET_ITEM(copy.ptr(), index, item.release().ptr());
  }
  if (!changed) return py::reinterpret_borrow<py::object>(object);
  if (PyList_Check(object)) return py::list(copy);
  if (PySlice_Check(object)) return py::type::handle_of(object)(*copy);
  if (!PyTuple_CheckExact(object) && py::hasattr(object, "_make")) {
    return py::handle(object).attr("_make")(copy);
  }
  return std::move(copy);
}

// Null keywords stay null.
template <typename Replace>
std::pair<py::object, py::object> ReplacedCall(PyObject* arguments, PyObject* keywords,
                                               Replace replace) {
  py::object positional = Replaced(arguments, -1, replace);
  py::object named = keywords ? py::dict() : py::object();
  PyObject *name, *value;
  for (Py_ssize_t at = 0; keywords && PyDict_Next(keywords, &at, &name, &value);) {
    named[name] = Replaced(value, 0, replace);
  }
  return {std::move(positional), std::move(named)};
}

template <typename Objects>
py::list ListOf(const Objects& objects) {
  py::list list;
  for (py::handle object : objects) list.append(object);
  return list;
}

inline py::dict DictOf(PyObject* keywords) {
  return keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict();
}

inline py::object Checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace dtx

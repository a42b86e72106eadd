// Finding a call's route. Python chooses one for each new kind of call, and it is remembered here.
#include "bindings/gate.h"

#include <cstring>
#include <utility>

#include "bindings/arguments.h"
#include "bindings/layouts.h"
#include "bindings/shortcut.h"

namespace dtx {
namespace {

constexpr Py_ssize_t kMaxRoutes = 1 << 14;

// None of these is ever released, since operators may run while Python ends.
struct {
  py::handle choose_route, is_grad_enabled, derived_weights, routes, traces;
  // For static mode, which Paddle tells by a thread's lack of a tracer.
  PyTypeObject* value_type = nullptr;
  py::handle is_dist_value, thread_state, append_to_program;
  py::handle inside_map, draw_inside;
} gate;

thread_local bool bypassed = false;

bool HoldsDist(PyObject* object, int depth) {
  if (PyLong_CheckExact(object)) return false;
  if (IsTensor(object)) return IsDist(object);
  if (Py_TYPE(object) == gate.value_type) {
    const auto found =
        py::reinterpret_steal<py::object>(PyObject_CallOneArg(gate.is_dist_value.ptr(), object));
    if (!found) PyErr_Clear();
    return found.ptr() == Py_True;
  }
  if (depth == kMaxDepth) return false;
  for (PyObject* item : Items(object)) {
    if (HoldsDist(item, depth + 1)) return true;
  }
  return false;
}

// One walk over a call, for its tensors and for all that its route may depend on.
class Call {
 public:
  Call(PyObject* op, PyObject* arguments, PyObject* keywords) : keys_floats_(PyFunction_Check(op)) {
    key.Add(reinterpret_cast<intptr_t>(op));
    Add(arguments, -1);
    PyObject *name, *value;
    for (Py_ssize_t at = 0; keywords && PyDict_Next(keywords, &at, &name, &value);) {
      Add(name, 0);
      Add(value, 0);
    }
  }

  Key key;
  Operands operands;
  bool is_keyed = true;

 private:
  enum Kind { kDist, kDense, kInteger, kFloat, kText, kItems, kOfType };

  void Add(PyObject* object, int depth) {
    if (IsTensor(object)) return AddTensor(object);
    if (PyFloat_Check(object)) {
      // A learning rate changes at every step. Of a float, our own rules only ask whether it is 0.
      const double value = PyFloat_AS_DOUBLE(object);
      int64_t bits = value != 0;
      if (keys_floats_) std::memcpy(&bits, &value, sizeof(bits));
      key.Add(kFloat);
      return key.Add(bits);
    }
    if (PyUnicode_Check(object)) {
      key.Add(kText);
      return key.AddText(py::handle(object).cast<std::string>());
    }
    if ((IsSequence(object) || PySlice_Check(object)) && depth < kMaxDepth) {
      const Items items(object);
      key.Add(kItems);
      key.Add(PySlice_Check(object) + 2 * PyList_Check(object));
      key.Add(items.count);
      for (PyObject* item : items) Add(item, depth + 1);
      return;
    }
    // Integers, booleans and dtypes. An array has __index__ too, and is no number.
    if (PyIndex_Check(object) && !PySequence_Check(object)) {
      key.Add(kInteger);
      key.Add(PyBool_Check(object));
      key.Add(PyNumber_AsSsize_t(object, nullptr));
      if (PyErr_Occurred()) throw py::error_already_set();
      return;
    }
    key.Add(kOfType);
    key.Add(reinterpret_cast<intptr_t>(PyType_Check(object) ? object
                                                            : py::type::handle_of(object).ptr()));
    is_keyed =
        is_keyed && (object == Py_None || object == Py_Ellipsis || PyCallable_Check(object) ||
                     std::strstr(Py_TYPE(object)->tp_name, "Place"));
  }

  void AddTensor(PyObject* object) {
    operands.push_back(object);
    if (IsDist(object)) {
      key.Add(kDist);
      key.AddLayout(*static_cast<const DistTensor*>(TensorIn(object).impl().get()));
    } else if (const DenseTensor* dense = DenseOrNull(object); dense && HasData(*dense)) {
      key.Add(kDense);
      key.Add(dense->dims().size());
      for (int dim = 0; dim < dense->dims().size(); ++dim) key.Add(dense->dims()[dim]);
    } else {
      is_keyed = false;
      return;
    }
    key.Add(static_cast<int64_t>(TensorIn(object).dtype()));
    key.Add(NeedsGradient(object) && IsRecording());
    key.Add(Py_TYPE(object) != tensor_type ||
            (PyDict_GET_SIZE(gate.derived_weights.ptr()) &&
             gate.derived_weights.contains(reinterpret_cast<uintptr_t>(object))));
  }

  bool IsRecording() {
    if (!recording_) recording_ = gate.is_grad_enabled().ptr() == Py_True;
    return *recording_;
  }

  const bool keys_floats_;
  std::optional<bool> recording_;
};

// The arguments, with `values` in the places of their tensors.
std::pair<py::object, py::object> Substitute(const py::tuple& arguments, const py::dict& keywords,
                                             const py::list& values) {
  size_t next = 0;
  return ReplacedCall(arguments.ptr(), keywords.ptr(),
                      [&](PyObject*) -> py::object { return values[next++]; });
}

py::object CallWith(py::handle op, const py::tuple& arguments, const py::dict& keywords,
                    const py::list& values) {
  const auto [positional, named] = Substitute(arguments, keywords, values);
  return Checked(PyObject_Call(op.ptr(), positional.ptr(), named.ptr()));
}

bool IsBuildingProgram() {
  static PyObject* const name = PyUnicode_InternFromString("_dygraph_tracer_");
  return gate.thread_state && gate.thread_state.attr(name).is_none();
}

// A route is called with the operands, the arguments and the keywords. Its `shortcut`, once it has
// one, does the same, but does not tell a trace where the call was made.
py::object Route(PyObject* op, PyObject* arguments, PyObject* keywords) {
  static PyObject* const shortcut_name = PyUnicode_InternFromString("shortcut");
  if (IsBuildingProgram()) {
    return gate.append_to_program(py::handle(op), py::handle(arguments), DictOf(keywords));
  }
  const Call call(op, arguments, keywords);
  const py::object key = call.key.bytes();
  auto route = py::reinterpret_borrow<py::object>(
      call.is_keyed ? PyDict_GetItem(gate.routes.ptr(), key.ptr()) : nullptr);
  if (!route) {
    route = gate.choose_route(py::handle(op), ListOf(call.operands), py::handle(arguments),
                              DictOf(keywords));
    if (PyDict_GET_SIZE(gate.routes.ptr()) >= kMaxRoutes) PyDict_Clear(gate.routes.ptr());
    if (call.is_keyed) gate.routes[key] = route;
  }
  const py::object shortcut = route.attr(shortcut_name);
  if (!shortcut.is_none() && !PyList_GET_SIZE(gate.traces.ptr())) {
    return TakeShortcut(shortcut, route, call.operands, arguments, keywords);
  }
  return route(ListOf(call.operands), py::handle(arguments), DictOf(keywords));
}

// Paddle's own handling of DistTensors, for this call and all that it calls.
py::object CallStock(py::handle op, const py::tuple& arguments, const py::dict& keywords) {
  const bool before = std::exchange(bypassed, true);
  PyObject* result = PyObject_Call(op.ptr(), arguments.ptr(), keywords.ptr());
  bypassed = before;
  return Checked(result);
}

void ConfigureGate(py::type of_tensors, py::object choose_route, py::object is_grad_enabled,
                   py::dict derived_weights, py::dict routes, py::list traces) {
  tensor_type = reinterpret_cast<PyTypeObject*>(of_tensors.release().ptr());
  gate.choose_route = choose_route.release();
  gate.is_grad_enabled = is_grad_enabled.release();
  gate.derived_weights = derived_weights.release();
  gate.routes = routes.release();
  gate.traces = traces.release();
}

}  // namespace

bool NeedsRoute(PyObject* argument) { return HoldsDist(argument, 0) && !bypassed; }

PyObject* TakeRoute(PyObject* op, PyObject* arguments, PyObject* keywords) {
  try {
    return Route(op, arguments, keywords).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

bool IsInsideMap() {
  PyObject* found = nullptr;
  if (!gate.inside_map || PyContextVar_Get(gate.inside_map.ptr(), Py_None, &found) < 0)
    return false;
  return !py::reinterpret_steal<py::object>(found).is_none() && !bypassed;
}

PyObject* DrawInside(PyObject* op, PyObject* arguments, PyObject* keywords) {
  if (IsBuildingProgram()) return TakeRoute(op, arguments, keywords);
  return PyObject_CallFunctionObjArgs(gate.draw_inside.ptr(), op, arguments,
                                      keywords ? keywords : Py_None, nullptr);
}

void BindGate(py::module_& module) {
  module.def("configure_gate", &ConfigureGate);
  module.def("route_programs", [](py::type value_type, py::object is_dist_value,
                                  py::object thread_state, py::object append_to_program) {
    gate.value_type = reinterpret_cast<PyTypeObject*>(value_type.release().ptr());
    gate.is_dist_value = is_dist_value.release();
    gate.thread_state = thread_state.release();
    gate.append_to_program = append_to_program.release();
  });
  module.def("route_draws", [](py::object inside_map, py::object draw_inside) {
    gate.inside_map = inside_map.release();
    gate.draw_inside = draw_inside.release();
  });
  module.def("substitute", &Substitute);
  module.def("call_with", &CallWith);
  module.def("call_stock", &CallStock);
  // For a Python function that has a rule.
  module.def("pass_gate", [](py::handle op, const py::tuple& arguments, const py::dict& keywords) {
    bool routed = false;
    for (py::handle argument : arguments) routed = routed || NeedsRoute(argument.ptr());
    for (auto item : keywords) routed = routed || NeedsRoute(item.second.ptr());
    return routed ? Route(op.ptr(), arguments.ptr(), keywords.ptr())
                  : Checked(PyObject_Call(op.ptr(), arguments.ptr(), keywords.ptr()));
  });
}

}  // namespace dtx

// Finding a call's route. Python chooses one for each new kind of call, and it is remembered here.
#include "bindings/gate.h"

#include <cstring>
#include <utility>

#include "bindings/layouts.h"

namespace dtx {
namespace {

constexpr Py_ssize_t kMaxRoutes = 1 << 14;
// A list of tensors, or a slice in an index, is one level down. Nothing of Paddle's is further.
constexpr int kMaxDepth = 3;

// None of these is ever released, since operators may run while Python ends.
struct {
  PyTypeObject* tensor_type = nullptr;
  py::handle choose_route, is_grad_enabled, derived_weights, routes;
  // For static mode, which Paddle tells by a thread's lack of a tracer.
  PyTypeObject* value_type = nullptr;
  py::handle is_dist_value, thread_state, append_to_program;
  py::handle inside_map, draw_inside;
} gate;

thread_local bool bypassed = false;

bool IsTensor(PyObject* object) { return PyObject_TypeCheck(object, gate.tensor_type); }
bool IsSequence(PyObject* object) { return PyTuple_Check(object) || PyList_Check(object); }

const paddle::Tensor& TensorIn(PyObject* object) {
  return reinterpret_cast<paddle::pybind::TensorObject*>(object)->tensor;
}

bool IsDist(PyObject* tensor) {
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
  py::list operands;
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
    operands.append(object);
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
    key.Add(Py_TYPE(object) != gate.tensor_type ||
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
  if (py::hasattr(object, "_make")) return py::handle(object).attr("_make")(copy);
  return std::move(copy);
}

template <typename Replace>
std::pair<py::object, py::object> ReplacedCall(PyObject* arguments, PyObject* keywords,
                                               Replace replace) {
  py::object positional = Replaced(arguments, -1, replace);
  py::dict named;
  PyObject *name, *value;
  for (Py_ssize_t at = 0; keywords && PyDict_Next(keywords, &at, &name, &value);) {
    named[name] = Replaced(value, 0, replace);
  }
  return {std::move(positional), std::move(named)};
}

py::object Checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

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

// The dense kernel on the pieces as they lie. Null if an operand has no data.
py::object CallOnPieces(PyObject* op, PyObject* arguments, PyObject* keywords) {
  bool has_data = true;
  const auto [positional, named] = ReplacedCall(arguments, keywords, [&](PyObject* tensor) {
    if (!IsDist(tensor)) return py::reinterpret_borrow<py::object>(tensor);
    auto piece = std::make_shared<DenseTensor>();
    *piece = static_cast<const DistTensor*>(TensorIn(tensor).impl().get())->value();
    has_data = has_data && HasData(*piece);
    return ToPython(std::move(piece));
  });
  if (!has_data) return {};
  return Checked(PyObject_Call(op, positional.ptr(), keywords ? named.ptr() : nullptr));
}

bool IsBuildingProgram() {
  static PyObject* const name = PyUnicode_InternFromString("_dygraph_tracer_");
  return gate.thread_state && gate.thread_state.attr(name).is_none();
}

// A route is called with the operands, the arguments and the keywords. Once its `shortcut` is a
// Spec, the call needs no move and no graph, and its one result has that layout.
py::object Route(PyObject* op, PyObject* arguments, PyObject* keywords) {
  static PyObject* const shortcut_name = PyUnicode_InternFromString("shortcut");
  const auto named = [&] {
    return keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict();
  };
  if (IsBuildingProgram()) {
    return gate.append_to_program(py::handle(op), py::handle(arguments), named());
  }
  const Call call(op, arguments, keywords);
  const py::object key = call.key.bytes();
  auto route = py::reinterpret_borrow<py::object>(
      call.is_keyed ? PyDict_GetItem(gate.routes.ptr(), key.ptr()) : nullptr);
  if (!route) {
    route = gate.choose_route(py::handle(op), call.operands, py::handle(arguments), named());
    if (PyDict_GET_SIZE(gate.routes.ptr()) >= kMaxRoutes) PyDict_Clear(gate.routes.ptr());
    if (call.is_keyed) gate.routes[key] = route;
  }
  if (const py::object shortcut = route.attr(shortcut_name); !shortcut.is_none()) {
    if (const py::object piece = CallOnPieces(op, arguments, keywords)) {
      py::object result = shortcut.cast<const Spec&>().Wrap(piece);
      return result.is_none() ? route.attr("label")(piece) : result;
    }
  }
  return route(call.operands, py::handle(arguments), named());
}

// Paddle's own handling of DistTensors, for this call and all that it calls.
py::object CallStock(py::handle op, const py::tuple& arguments, const py::dict& keywords) {
  const bool before = std::exchange(bypassed, true);
  PyObject* result = PyObject_Call(op.ptr(), arguments.ptr(), keywords.ptr());
  bypassed = before;
  return Checked(result);
}

void ConfigureGate(py::type tensor_type, py::object choose_route, py::object is_grad_enabled,
                   py::dict derived_weights, py::dict routes) {
  gate.tensor_type = reinterpret_cast<PyTypeObject*>(tensor_type.release().ptr());
  gate.choose_route = choose_route.release();
  gate.is_grad_enabled = is_grad_enabled.release();
  gate.derived_weights = derived_weights.release();
  gate.routes = routes.release();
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

// Wrapping a local tensor as a DistTensor and unwrapping it, without a copy.
#include "bindings/layouts.h"
#include "bindings/views.h"

namespace dtx {
namespace {

py::tuple Describe(py::handle object) {
  const DistTensor& dist = Dist(object);
  const pd::ProcessMesh& mesh = MeshOf(dist);
  std::vector<PlacementCode> codes;
  ForEachCode(dist, [&](const PlacementCode& code) { codes.push_back(code); });
  const auto has_order = [](const PlacementCode& code) { return std::get<2>(code) != 0; };
  if (std::any_of(codes.begin(), codes.end(), has_order)) {
    for (size_t axis = 0; axis < codes.size(); ++axis) {
      int64_t& kind = std::get<0>(codes[axis]);
      if (kind == kShard) kind = KindOfShard(SplitFactorIn(dist.dist_attr(), axis));
    }
  }
  return py::make_tuple(ToTuple(dist.dims()), mesh.shape(), mesh.process_ids(), mesh.dim_names(),
                        codes);
}

// Bytes that are equal when two DistTensors' descriptions are; None for any other object.
py::object LayoutKey(py::handle object) {
  const DistTensor* dist = DistOrNull(object);
  if (!dist) return py::none();
  Key key;
  key.AddLayout(*dist);
  return key.bytes();
}

// The arguments besides int that may decide a shape, as in mapping/options.py.
py::handle layer_type, numpy_integer_type;

bool IsA(py::handle object, py::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

// Bytes that are equal when local_map treats two lists of arguments alike. None if one of them
// takes more than a glance: a container, or a dense tensor that needs a gradient. The last byte
// says whether any is a view or has one.
py::object ArgumentsKey(const py::tuple& arguments, bool recording) {
  enum Kind { kConstant, kTracked, kInteger, kLayer, kOther };
  Key key;
  key.Add(recording);
  bool has_linked = false;
  for (py::handle argument : arguments) {
    PyObject* object = argument.ptr();
    if (const DistTensor* dist = DistOrNull(argument)) {
      key.Add(recording && NeedsGradient(argument) ? kTracked : kConstant);
      key.Add(static_cast<int64_t>(dist->dtype()));
      key.AddLayout(*dist);
      has_linked |= IsLinked(argument);
    } else if (PyLong_Check(object) || IsA(argument, numpy_integer_type)) {
      int overflow = 0;
      key.Add(kInteger);
      key.Add(PyLong_AsLongLongAndOverflow(object, &overflow));
      if (overflow) return py::none();
    } else if (PyTuple_Check(object) || PyList_Check(object) || PyDict_Check(object) ||
               (recording && TensorOrNull(argument) && NeedsGradient(argument))) {
      return py::none();
    } else if (IsA(argument, layer_type)) {
      key.Add(kLayer);
      key.AddText(py::str(argument.attr("full_name")()));
    } else {
      key.Add(kOther);
    }
  }
  key.Add(has_linked);
  return key.bytes();
}

// For a call like an earlier one. A closure spares each call the search for an object's type.
py::cpp_function Unwrapper(std::vector<std::optional<Spec>> specs) {
  return py::cpp_function([specs = std::move(specs)](const py::tuple& arguments) -> py::object {
    py::tuple pieces(specs.size());
    for (size_t index = 0; index < specs.size(); ++index) {
      py::object piece = arguments[index];
      if (specs[index] && (piece = specs[index]->Unwrap(piece)).is_none()) return py::none();
      pieces[index] = piece;
    }
    return std::move(pieces);
  });
}

// It gives None if a value is not like the earlier call's, or is to be constant and needs a
// gradient.
py::cpp_function Wrapper(std::vector<Spec> specs, std::vector<int> dtypes) {
  return py::cpp_function([=](const py::tuple& values, bool constant) -> py::object {
    if (values.size() != specs.size()) return py::none();
    py::tuple results(specs.size());
    for (size_t index = 0; index < specs.size(); ++index) {
      const py::object value = values[index], result = specs[index].Wrap(value);
      if (result.is_none() || static_cast<int>(Local(value).dtype()) != dtypes.at(index) ||
          (constant && NeedsGradient(value))) {
        return py::none();
      }
      results[index] = result;
    }
    return std::move(results);
  });
}

}  // namespace

void BindDistTensor(py::module_& module) {
  layer_type = py::object(py::module_::import("paddle.nn").attr("Layer")).release();
  numpy_integer_type = py::object(py::module_::import("numpy").attr("integer")).release();
  py::class_<Spec, std::shared_ptr<Spec>>(module, "Spec", py::module_local())
      .def(py::init<const Sizes&, const Sizes&, const Sizes&, const std::vector<std::string>&,
                    const std::vector<PlacementCode>&, const std::optional<Sizes>&>())
      .def("wrap", &Spec::Wrap)
      .def("unwrap", &Spec::Unwrap)
      .def("unallocated", &Spec::Unallocated);
  module.def("unwrapper", &Unwrapper);
  module.def("wrapper", &Wrapper);
  module.def("arguments_key", &ArgumentsKey);
  module.def("describe", &Describe);
  module.def("layout_key", &LayoutKey);
}

}  // namespace dtx

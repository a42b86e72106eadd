// Wrapping a local tensor as a DistTensor and unwrapping it, without a copy.
#include <optional>

#include "bindings/common.h"
#include "paddle/utils/small_vector.h"

namespace dtx {
namespace {

namespace pd = phi::distributed;

// runtime/convert.py writes and reads the same codes.
enum PlacementKind : int64_t { kReplicate, kShard, kPartial, kStridedShard };
// The kind; the dim or the reduction; the order among the axes that split one dim.
using PlacementCode = std::tuple<int64_t, int64_t, int64_t>;

std::shared_ptr<pd::Placement> Decode(const PlacementCode& code) {
  const auto& [kind, value, order] = code;
  if (kind == kPartial) return std::make_shared<pd::Partial>(static_cast<phi::ReduceType>(value));
  if (kind != kShard) return std::make_shared<pd::Replicate>();
#if DTX_PADDLE_VERSION >= 30200
  if (order != 0) return std::make_shared<pd::CoShard>(value, order);
#endif
  return std::make_shared<pd::Shard>(static_cast<int>(value));
}

PlacementCode Encode(const pd::Placement& placement) {
  if (placement.is_partial()) {
    const auto reduction = static_cast<const pd::Partial&>(placement).get_reduce_type();
    return {kPartial, static_cast<int64_t>(reduction), 0};
  }
  if (!placement.is_shard()) return {kReplicate, 0, 0};
  const auto& shard = static_cast<const pd::Shard&>(placement);
#if DTX_PADDLE_VERSION >= 30200
  if (shard.get_split_factor() != 1) return {kStridedShard, shard.get_dim(), 0};
  return {kShard, shard.get_dim(), shard.get_co_shard_order()};
#else
  return {kShard, shard.get_dim(), 0};
#endif
}

// A layout in Paddle's terms, with this rank's local shape. Python checks it and caches it.
class Spec {
 public:
  Spec(const Sizes& shape, const Sizes& mesh_shape, const Sizes& ranks,
       const std::vector<std::string>& names, const std::vector<PlacementCode>& codes,
       const std::optional<Sizes>& local_shape)
      : dims_(ToDims(shape)), mesh_(mesh_shape, ranks, names) {
    std::vector<bool> split(shape.size());
    for (const PlacementCode& code : codes) {
      placements_.push_back(Decode(code));
      if (std::get<0>(code) != kShard) continue;
      nested_ = nested_ || split.at(std::get<1>(code));
      split.at(std::get<1>(code)) = true;
    }
    attr_ = pd::ToTensorDistAttr(mesh_, placements_, dims_);
    if (local_shape) local_dims_ = ToDims(*local_shape);
  }

  // None unless `local` is a contiguous dense tensor with data, of this rank's shape.
  py::object Wrap(py::handle local) const {
    const DenseTensor* dense = DenseOrNull(local);
    if (!dense || !Fits(*dense) || !dense->meta().is_contiguous()) return py::none();
    return ToPython(Make(*dense));
  }

  // None unless the DistTensor's shard has data, of this rank's shape.
  py::object Unwrap(py::handle dist) const {
    const DenseTensor& value = Dist(dist).value();
    if (!Fits(value)) return py::none();
    auto local = std::make_shared<DenseTensor>();
    *local = value;
    return ToPython(std::move(local));
  }

  // A DistTensor with no data, but with a place. An empty shard gets none, or it would count as
  // data.
  py::object Unallocated(int dtype, const Device& device) const {
    const phi::DenseTensorMeta meta(static_cast<phi::DataType>(dtype), local_dims_.value_or(dims_));
    std::shared_ptr<phi::Allocation> holder;
    if (!local_dims_ || product(*local_dims_) > 0) {
      holder = std::make_shared<phi::Allocation>(nullptr, 0, ToPlace(device));
    }
    return ToPython(Make(DenseTensor(holder, meta)));
  }

 private:
  bool Fits(const DenseTensor& local) const {
    return local_dims_ && HasData(local) && local.dims() == *local_dims_;
  }

  // Assigning a DenseTensor shares its storage and its inplace version counter.
  std::shared_ptr<DistTensor> Make(const DenseTensor& local) const {
    std::shared_ptr<DistTensor> dist;
#if DTX_PADDLE_VERSION >= 30200
    // The cheaper constructor would respell [Shard(0), Shard(0)] with shard orders.
    if (nested_) {
      dist = std::make_shared<DistTensor>(std::make_shared<DenseTensor>(local), dims_, mesh_,
                                          placements_);
    }
#endif
    if (!dist) dist = std::make_shared<DistTensor>(dims_, attr_);
    *dist->unsafe_mutable_value() = local;
    return dist;
  }

  phi::DDim dims_;
  pd::ProcessMesh mesh_;
  pd::Placements placements_;
  pd::TensorDistAttr attr_;
  bool nested_ = false;
  std::optional<phi::DDim> local_dims_;  // none on a rank outside the mesh
};

// A DistTensor holds its layout twice, and Paddle 2.6 does not always set the second copy.
#if DTX_PADDLE_VERSION < 30000
const pd::ProcessMesh& MeshOf(const DistTensor& dist) { return dist.dist_attr().process_mesh(); }
pd::Placements PlacementsOf(const DistTensor& dist) { return pd::ToPlacements(dist.dist_attr()); }
#else
const pd::ProcessMesh& MeshOf(const DistTensor& dist) { return dist.process_mesh(); }
const pd::Placements& PlacementsOf(const DistTensor& dist) { return dist.placements(); }
#endif

template <typename Visit>
void ForEachCode(const DistTensor& dist, Visit visit) {
  const pd::Placements& placements = PlacementsOf(dist);
  // Stock code leaves placement lists that are longer or shorter than the mesh.
  for (size_t axis = 0; axis < MeshOf(dist).shape().size(); ++axis) {
    visit(axis < placements.size() ? Encode(*placements[axis]) : PlacementCode{kReplicate, 0, 0});
  }
}

py::tuple Describe(py::handle object) {
  const DistTensor& dist = Dist(object);
  const pd::ProcessMesh& mesh = MeshOf(dist);
  std::vector<PlacementCode> codes;
  ForEachCode(dist, [&](const PlacementCode& code) { codes.push_back(code); });
  return py::make_tuple(ToTuple(dist.dims()), mesh.shape(), mesh.process_ids(), mesh.dim_names(),
                        codes);
}

class Key {
 public:
  // Most numbers take one byte, since Python hashes and compares the key on every call.
  void Add(int64_t value) {
    const bool is_small = 0 <= value && value < kLarge;
    bytes_.push_back(static_cast<char>(is_small ? value : kLarge));
    if (!is_small) Append(&value, sizeof(value));
  }

  void AddText(const std::string& text) {
    Add(text.size());
    Append(text.data(), text.size());
  }

  void AddLayout(const DistTensor& dist) {
    const pd::ProcessMesh& mesh = MeshOf(dist);
    AddAll(dist.dims().Get(), std::max(dist.dims().size(), 0));
    AddAll(mesh.shape().data(), mesh.shape().size());
    AddRanks(mesh.process_ids());
    for (const std::string& name : mesh.dim_names()) AddText(name);
    ForEachCode(dist, [this](const PlacementCode& code) {
      std::apply([this](auto... parts) { (Add(parts), ...); }, code);
    });
  }

  py::object bytes() const { return py::bytes(bytes_.data(), bytes_.size()); }

 private:
  static constexpr int64_t kLarge = 255;

  void Append(const void* data, size_t size) {
    bytes_.append(static_cast<const char*>(data), static_cast<const char*>(data) + size);
  }

  void AddAll(const int64_t* items, int64_t count) {
    Add(count);
    for (int64_t index = 0; index < count; ++index) Add(items[index]);
  }

  // As runs of consecutive ranks, so that a mesh of thousands has a short key too.
  void AddRanks(const Sizes& ranks) {
    Add(ranks.size());
    for (size_t start = 0, stop = 0; start < ranks.size(); start = stop) {
      while (++stop < ranks.size() && ranks[stop] == ranks[stop - 1] + 1) continue;
      Add(ranks[start]);
      Add(stop - start);
    }
  }

  paddle::small_vector<char, 256> bytes_;
};

// Bytes that are equal when two DistTensors' descriptions are; None for any other object.
py::object LayoutKey(py::handle object) {
  const DistTensor* dist = DistOrNull(object);
  if (!dist) return py::none();
  Key key;
  key.AddLayout(*dist);
  return key.bytes();
}

bool NeedsGradient(py::handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("stop_gradient");
  return tensor.attr(name).ptr() != Py_True;
}

// The arguments besides int that may decide a shape, as in mapping/options.py.
py::handle layer_type, numpy_integer_type;

bool IsA(py::handle object, py::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

// Bytes that are equal when local_map treats two lists of arguments alike. None if one of them
// takes more than a glance: a container, or a dense tensor that needs a gradient.
py::object ArgumentsKey(const py::tuple& arguments, bool recording) {
  enum Kind { kConstant, kTracked, kInteger, kLayer, kOther };
  Key key;
  key.Add(recording);
  for (py::handle argument : arguments) {
    PyObject* object = argument.ptr();
    if (const DistTensor* dist = DistOrNull(argument)) {
      key.Add(recording && NeedsGradient(argument) ? kTracked : kConstant);
      key.Add(static_cast<int64_t>(dist->dtype()));
      key.AddLayout(*dist);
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
  py::class_<Spec>(module, "Spec", py::module_local())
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

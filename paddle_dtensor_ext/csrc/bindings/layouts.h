// A layout in Paddle's terms, and as the bytes of a cache's key.
#pragma once

#include <optional>

#include "bindings/common.h"
#include "paddle/utils/small_vector.h"

namespace dtx {

namespace pd = phi::distributed;

// runtime/convert.py writes and reads the same codes.
enum PlacementKind : int64_t { kReplicate, kShard, kPartial, kStridedShard };
// The kind; the dim or the reduction; the order among the axes that split one dim.
// From kStridedShard on, the kind is a Shard's split factor plus one.
using PlacementCode = std::tuple<int64_t, int64_t, int64_t>;

inline std::shared_ptr<pd::Placement> Decode(const PlacementCode& code) {
  const auto& [kind, value, order] = code;
  if (kind == kPartial) return std::make_shared<pd::Partial>(static_cast<phi::ReduceType>(value));
  if (kind == kReplicate) return std::make_shared<pd::Replicate>();
#if DTX_PADDLE_VERSION >= 30200
  if (kind >= kStridedShard) return std::make_shared<pd::Shard>(value, kind - 1);
  if (order != 0) return std::make_shared<pd::CoShard>(value, order);
#endif
  return std::make_shared<pd::Shard>(static_cast<int>(value));
}

inline int64_t KindOfShard(int64_t split_factor) {
  return split_factor > 1 ? split_factor + 1 : kShard;
}

inline PlacementCode Encode(const pd::Placement& placement) {
  if (placement.is_partial()) {
    const auto reduction = static_cast<const pd::Partial&>(placement).get_reduce_type();
    return {kPartial, static_cast<int64_t>(reduction), 0};
  }
  if (!placement.is_shard()) return {kReplicate, 0, 0};
  const auto& shard = static_cast<const pd::Shard&>(placement);
#if DTX_PADDLE_VERSION >= 30200
  return {KindOfShard(shard.get_split_factor()), shard.get_dim(), shard.get_co_shard_order()};
#else
  return {kShard, shard.get_dim(), 0};
#endif
}

// A DistTensor holds its layout twice, and Paddle 2.6 does not always set the second copy.
#if DTX_PADDLE_VERSION < 30000
inline const pd::ProcessMesh& MeshOf(const DistTensor& dist) {
  return dist.dist_attr().process_mesh();
}
inline pd::Placements PlacementsOf(const DistTensor& dist) {
  return pd::ToPlacements(dist.dist_attr());
}
#else
inline const pd::ProcessMesh& MeshOf(const DistTensor& dist) { return dist.process_mesh(); }
inline const pd::Placements& PlacementsOf(const DistTensor& dist) { return dist.placements(); }
#endif

template <typename Visit>
void ForEachCode(const DistTensor& dist, Visit visit) {
  const pd::Placements& placements = PlacementsOf(dist);
  // Stock code leaves placement lists that are longer or shorter than the mesh.
  for (size_t axis = 0; axis < MeshOf(dist).shape().size(); ++axis) {
    visit(axis < placements.size() ? Encode(*placements[axis]) : PlacementCode{kReplicate, 0, 0});
  }
}

// Where Paddle spells out the order of a dim's axes, only the dist_attr still has a split factor.
inline int64_t SplitFactorIn([[maybe_unused]] const pd::TensorDistAttr& attr,
                             [[maybe_unused]] size_t axis) {
#if DTX_PADDLE_VERSION >= 30200
  return attr.get_split_factor(axis);
#else
  return 1;
#endif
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
    int64_t orders = 0;
    ForEachCode(dist, [&](const PlacementCode& code) {
      std::apply([this](auto... parts) { (Add(parts), ...); }, code);
      orders |= std::get<2>(code);
    });
    for (size_t axis = 0; orders && axis < mesh.shape().size(); ++axis) {
      Add(SplitFactorIn(dist.dist_attr(), axis));
    }
  }

  bool operator==(const Key& other) const { return bytes_ == other.bytes_; }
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
      if (!placements_.back()->is_shard()) continue;
      nested_ = nested_ || split.at(std::get<1>(code));
      split.at(std::get<1>(code)) = true;
    }
    attr_ = pd::ToTensorDistAttr(mesh_, placements_, dims_);
    if (local_shape) local_dims_ = ToDims(*local_shape);
    key_.AddLayout(*Make(WithoutMemory(phi::DataType::FLOAT32, phi::CPUPlace())));
  }

  // Null unless `local` is contiguous, and has data of this rank's shape.
  std::shared_ptr<DistTensor> Labelled(const DenseTensor& local) const {
    return Fits(local) && local.meta().is_contiguous() ? Make(local) : nullptr;
  }

  // The same from Python, with None for anything else too.
  py::object Wrap(py::handle local) const {
    const DenseTensor* dense = DenseOrNull(local);
    auto dist = dense ? Labelled(*dense) : nullptr;
    return dist ? ToPython(std::move(dist)) : py::none();
  }

  // Whether `dist` has this layout, and data.
  bool Describes(const DistTensor& dist) const {
    Key key;
    key.AddLayout(dist);
    return key == key_ && Fits(dist.value());
  }

  bool Fits(const DenseTensor& local) const {
    return local_dims_ && HasData(local) && local.dims() == *local_dims_;
  }

  // None unless the DistTensor's shard has data, of this rank's shape.
  py::object Unwrap(py::handle dist) const {
    const DenseTensor& value = Dist(dist).value();
    return Fits(value) ? AliasOf(value) : py::none();
  }

  // A DistTensor with no data, but with a place. An empty shard gets none, or it would count as
  // data.
  py::object Unallocated(int dtype, const Device& device) const {
    DenseTensor local = WithoutMemory(static_cast<phi::DataType>(dtype), ToPlace(device));
    if (local_dims_ && product(*local_dims_) == 0)
      local = DenseTensor(std::shared_ptr<phi::Allocation>(), local.meta());
    return ToPython(Make(local));
  }

 private:
  DenseTensor WithoutMemory(phi::DataType dtype, const phi::Place& place) const {
    return DenseTensor(std::make_shared<phi::Allocation>(nullptr, 0, place),
                       phi::DenseTensorMeta(dtype, local_dims_.value_or(dims_)));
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
  Key key_;
  bool nested_ = false;
  std::optional<phi::DDim> local_dims_;  // none on a rank outside the mesh
};

inline auto StopGradientOf(py::handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("stop_gradient");
  return tensor.attr(name);
}

inline bool NeedsGradient(py::handle tensor) { return StopGradientOf(tensor).ptr() != Py_True; }

inline void RequireGradient(py::handle tensor) { StopGradientOf(tensor) = py::handle(Py_False); }

}  // namespace dtx

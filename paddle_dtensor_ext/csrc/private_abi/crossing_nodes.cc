// Our own kind of autograd node, with one argument and one result. Each operator needs two, and a
// PyLayer costs more than a small kernel. A gradient that only changes its label stays in C++.
#include <array>
#include <unordered_map>

#include "bindings/exceptions.h"
#include "bindings/passage.h"
#include "bindings/releasing.h"
#include "private_abi/grad_nodes.h"

namespace dtx {
namespace {

// A place in the graph (node, slot, index), and a passage's sharing number.
using Entrance = std::array<uintptr_t, 4>;

struct HashOfEntrance {
  size_t operator()(const Entrance& entrance) const {
    return (entrance[0] * 31 + entrance[1] * 7 + entrance[2]) ^ (entrance[3] << 7);
  }
};

// Under the GIL. A node keeps the one that it follows alive, so no address here is reused.
auto& shared_entries =
    *new std::unordered_map<Entrance, std::weak_ptr<egr::GradNodeBase>, HashOfEntrance>;

Entrance EntranceOf(const paddle::Tensor& tensor, const Passage& passage) {
  const auto [slot, index] = egr::EagerUtils::OutRankInfo(tensor);
  const auto node = reinterpret_cast<uintptr_t>(egr::EagerUtils::grad_node(tensor).get());
  return {node, slot, index, passage.sharing};
}

class CrossingNode final : public egr::GradNodeBase {
 public:
  CrossingNode(py::handle owner, Passage& passage, const Entrance& entrance)
      : GradNodeBase(1, 1), owner_(owner.inc_ref()), passage_(passage), entrance_(entrance) {}

  ~CrossingNode() override {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire locked;
    const auto found = entrance_[3] ? shared_entries.find(entrance_) : shared_entries.end();
    if (found != shared_entries.end() && found->second.expired()) shared_entries.erase(found);
    owner_.dec_ref();
  }

  egr::Gradients operator()(egr::Gradients& given, bool create_graph, bool) override {
    const egr::Gradients hooked = HasHooks(this) ? ApplyGradientHooks(given) : egr::Gradients();
    const paddle::Tensor& gradient = (hooked.empty() ? given : hooked)[0][0];
    egr::Gradients result(1);
    auto relabelled = create_graph ? nullptr : Relabelled(gradient);
    result[0].push_back(relabelled ? paddle::Tensor(std::move(relabelled))
                                   : FromPython(gradient, create_graph));
    return result;
  }

  void ClearTensorWrappers() override {
    if (passage_.retained.is_none()) return;
    const py::gil_scoped_acquire locked;
    passage_.retained = py::none();
  }

  std::shared_ptr<GradNodeBase> Copy() const override {
    const py::gil_scoped_acquire locked;
    owner_.inc_ref();
    return std::shared_ptr<GradNodeBase>(new CrossingNode(*this));
  }

  std::string name() override { return passage_.enters ? "ToPiece" : "FromPiece"; }

 private:
  CrossingNode(const CrossingNode&) = default;

  std::shared_ptr<phi::TensorBase> Relabelled(const paddle::Tensor& gradient) const {
    if (!passage_.plain || !gradient.impl()) return nullptr;
    if (passage_.enters) {
      if (!gradient.is_dense_tensor()) return nullptr;
      return passage_.plain->Labelled(*static_cast<DenseTensor*>(gradient.impl().get()));
    }
    if (!gradient.is_dist_tensor()) return nullptr;
    auto* dist = static_cast<DistTensor*>(gradient.impl().get());
    DenseTensor* piece = dist->unsafe_mutable_value();
    // Paddle overwrites a gradient that it holds the last reference to. This piece counts the
    // references to its DistTensor as its own, so it needs a copy only if others share its memory.
    if (!passage_.plain->Describes(*dist) || piece->Holder().use_count() > 1) return nullptr;
    return std::shared_ptr<DenseTensor>(gradient.impl(), piece);
  }

  paddle::Tensor FromPython(const paddle::Tensor& gradient, bool create_graph) const {
    const py::gil_scoped_acquire locked;
    const bool is_absent =
        !gradient.impl() ||
        (gradient.is_dense_tensor() && !static_cast<DenseTensor*>(gradient.impl().get())->Holder());
    const py::object result =
        CallReported(passage_.backward, passage_.report,
                     is_absent ? py::none() : ToPython(gradient), create_graph, passage_.retained);
    return result.is_none() ? paddle::Tensor() : *TensorOrNull(result);
  }

  py::handle owner_;
  Passage& passage_;
  Entrance entrance_;
};

}  // namespace

void Cross(py::handle argument, py::handle result, py::handle owner, Passage& passage) {
  paddle::Tensor &before = *TensorOrNull(argument), &after = *TensorOrNull(result);
  if (passage.enters && egr::CheckGradNodeAccumulation) egr::CheckGradNodeAccumulation(before);
  const Entrance entrance = passage.sharing ? EntranceOf(before, passage) : Entrance();
  std::weak_ptr<egr::GradNodeBase>* shared = entrance[0] ? &shared_entries[entrance] : nullptr;
  std::shared_ptr<egr::GradNodeBase> node = shared ? shared->lock() : nullptr;
  if (!node) {
    node = std::make_shared<CrossingNode>(owner, passage, entrance);
    if (!passage.enters) node = ReleasedInTurn(std::move(node));
    const paddle::Tensor described = DescribedBy((passage.enters ? after : before).impl(), before);
    node->SetGradOutMeta(described, 0);
    node->SetGradInMeta(described, 0);
    if (shared) *shared = node;
  }
  egr::EagerUtils::SetHistory(egr::EagerUtils::autograd_meta(&after), node);
  RequireGradient(result);
}

bool IsUnenteredLeaf(py::handle tensor, const Passage& passage) {
  const Entrance entrance = EntranceOf(*TensorOrNull(tensor), passage);
  auto* node = reinterpret_cast<egr::GradNodeBase*>(entrance[0]);
  return !node || (IsLeafNode(node) && !shared_entries.count(entrance));
}

void BindCrossingNodes(py::module_& module) {
  py::class_<Passage>(module, "Passage", py::module_local())
      .def(py::init<bool, py::object, py::object, std::shared_ptr<Spec>, uintptr_t, py::object>())
      .def("cross", [](py::handle self, py::handle argument, py::object result) {
        TensorOf(argument), TensorOf(result);
        Cross(argument, result, self, self.cast<Passage&>());
        return result;
      });
}

}  // namespace dtx

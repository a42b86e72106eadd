// As much of Paddle's autograd classes as we use. The wheel exports them, but has no header.
// StudyNode in autograd.cc checks this against a real node at load.
#pragma once

#include <map>

#include "bindings/common.h"
#include "paddle/utils/small_vector.h"

#pragma GCC visibility push(default)
namespace egr {
using Gradients = paddle::small_vector<std::vector<paddle::Tensor>, 15>;
class AutogradMeta;

class GradNodeBase {
 public:
  GradNodeBase(size_t result_slots, size_t argument_slots);
  GradNodeBase(const GradNodeBase&);
  virtual ~GradNodeBase();
  virtual Gradients operator()(Gradients&, bool create_graph, bool is_new_grad) = 0;
  // After a backward that does not retain the graph.
  virtual void ClearTensorWrappers() = 0;
  // paddle.grad runs on copies of the nodes.
  virtual std::shared_ptr<GradNodeBase> Copy() const = 0;
  virtual std::string name();

  void SetGradInMeta(const paddle::Tensor& result, size_t slot);
  void SetGradOutMeta(const paddle::Tensor& argument, size_t slot);
  Gradients ApplyGradientHooks(const Gradients&);
  // Per argument, a vector of records. All that is used of a record is its first byte, the
  // stop_gradient flag.
  paddle::small_vector<std::vector<char>, 15>& MutableOutputMeta();
  std::vector<std::shared_ptr<GradNodeBase>> NextFunctions();

 private:
  void* room_for_members_[144];
};

class EagerUtils {
 public:
  static std::shared_ptr<GradNodeBase> grad_node(const paddle::Tensor&);
  static std::pair<size_t, size_t> OutRankInfo(const paddle::Tensor&);
  static AutogradMeta* autograd_meta(paddle::Tensor*);
  static void SetOutRankWithSlot(AutogradMeta*, size_t);
  static void SetHistory(AutogradMeta*, const std::shared_ptr<GradNodeBase>&);
};

// Has a leaf's node expect the dtype that the leaf has now. Null where Paddle casts no gradients.
[[gnu::weak]] void CheckGradNodeAccumulation(const paddle::Tensor&);
}  // namespace egr
#pragma GCC visibility pop

namespace dtx {

bool HasHooks(egr::GradNodeBase* node);
bool IsLeafNode(egr::GradNodeBase* node);

// Describes `tensor` to a node by its piece. Paddle would copy a DistTensor's layout, and never
// read it.
inline paddle::Tensor DescribedBy(std::shared_ptr<phi::TensorBase> piece, paddle::Tensor& tensor) {
  paddle::Tensor described(std::move(piece));
  described.set_autograd_meta(tensor.mutable_autograd_meta());
  return described;
}

}  // namespace dtx

// The autograd node of a mapped call, with any number of arguments and results. Its backward is in
// Python. A PyLayer would be a third of a small call's time.
#include "bindings/exceptions.h"
#include "bindings/layouts.h"
#include "bindings/releasing.h"
#include "private_abi/grad_nodes.h"

namespace dtx {
namespace {

// A node shares this with the copies that paddle.grad makes.
struct Backward {
  ~Backward() {
    if (!Py_IsInitialized()) {
      function.release(), report.release(), retained.release();
      return;
    }
    const py::gil_scoped_acquire locked;
    function = report = retained = py::object();
  }

  py::object function, report, retained;
};

class CallNode final : public egr::GradNodeBase {
 public:
  CallNode(size_t results, size_t arguments, std::shared_ptr<Backward> backward)
      : GradNodeBase(results, arguments), arguments_(arguments), backward_(std::move(backward)) {}

  egr::Gradients operator()(egr::Gradients& given, bool create_graph, bool) override {
    const egr::Gradients hooked = HasHooks(this) ? ApplyGradientHooks(given) : egr::Gradients();
    const py::gil_scoped_acquire locked;
    py::list gradients;
    for (const auto& slot : hooked.empty() ? given : hooked) {
      gradients.append(py::reinterpret_steal<py::object>(
          paddle::pybind::ToPyObject(slot[0], /*None without data*/ true)));
    }
    const py::tuple found = CallReported(backward_->function, backward_->report, gradients,
                                         create_graph, backward_->retained);
    egr::Gradients results(arguments_);
    for (size_t at = 0; at < arguments_; ++at) {
      const paddle::Tensor* gradient = at < found.size() ? TensorOrNull(found[at]) : nullptr;
      results[at].push_back(gradient ? *gradient : paddle::Tensor());
    }
    return results;
  }

  void ClearTensorWrappers() override {
    const py::gil_scoped_acquire locked;
    backward_->retained = py::none();
  }

  std::shared_ptr<GradNodeBase> Copy() const override { return std::make_shared<CallNode>(*this); }

  std::string name() override { return "LocalMap"; }

 private:
  size_t arguments_;
  std::shared_ptr<Backward> backward_;
};

// Stands between each of several results and their call. paddle.grad keeps one target for a node,
// and a node runs the hooks of all its results, even of those that got no gradient.
class ResultNode final : public egr::GradNodeBase {
 public:
  ResultNode() : GradNodeBase(1, 1) {}

  egr::Gradients operator()(egr::Gradients& given, bool, bool) override {
    return HasHooks(this) ? ApplyGradientHooks(given) : given;
  }

  void ClearTensorWrappers() override {}

  std::shared_ptr<GradNodeBase> Copy() const override {
    return std::make_shared<ResultNode>(*this);
  }

  std::string name() override { return "LocalMapResult"; }
};

paddle::Tensor Described(py::handle object) {
  paddle::Tensor& tensor = TensorOf(object);
  DenseTensor& local = Local(object);
  if (!HasData(local)) return tensor;
  return DescribedBy(std::shared_ptr<DenseTensor>(tensor.impl(), &local), tensor);
}

// Puts `results`, which are new, into the graph behind `arguments`. `backward` is called with the
// results' gradients, whether to record, and `retained`, which a backward that does not retain the
// graph turns into None. It returns the arguments' gradients.
void RecordCall(const py::list& arguments, const py::list& results, py::object backward,
                py::object report, py::object retained) {
  std::shared_ptr<Backward> shared(new Backward{backward, report, retained});
  const auto node = ReleasedInTurn<egr::GradNodeBase>(
      std::make_shared<CallNode>(results.size(), arguments.size(), std::move(shared)));
  for (size_t at = 0; at < arguments.size(); ++at) {
    if (egr::CheckGradNodeAccumulation) egr::CheckGradNodeAccumulation(TensorOf(arguments[at]));
    node->SetGradOutMeta(Described(arguments[at]), at);
  }
  for (size_t at = 0; at < results.size(); ++at) {
    egr::AutogradMeta* meta = egr::EagerUtils::autograd_meta(&TensorOf(results[at]));
    egr::EagerUtils::SetOutRankWithSlot(meta, at);
    egr::EagerUtils::SetHistory(meta, node);
    RequireGradient(results[at]);
    const paddle::Tensor described = Described(results[at]);
    node->SetGradInMeta(described, at);
    if (results.size() == 1) break;
    const auto own = std::make_shared<ResultNode>();
    own->SetGradOutMeta(described, 0);
    own->SetGradInMeta(described, 0);
    egr::EagerUtils::SetOutRankWithSlot(meta, 0);
    egr::EagerUtils::SetHistory(meta, own);
  }
}

}  // namespace

void BindCallNodes(py::module_& module) { module.def("record_call", &RecordCall); }

}  // namespace dtx

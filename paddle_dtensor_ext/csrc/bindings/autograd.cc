// Mending two faults of Paddle's PyLayer node, for our own nodes only.
//
// - It drops its Python context after a backward, under retain_graph=True too, and the next
//   backward through it follows the null pointer.
// - Under paddle.grad it refuses a gradient for an input that was pruned, and does not tell the
//   backward which those are. So no PyLayer with two inputs can serve paddle.grad for one.
//
// The wheel has no header from which to derive a better node. So each of our nodes gets a copy of
// the class's vtable with two methods wrapped. What that needs is looked up on a real node.
#include <dlfcn.h>
#include <link.h>

#include <cstring>
#include <utility>

#include "bindings/common.h"
#include "paddle/utils/small_vector.h"

#pragma GCC visibility push(default)
namespace egr {
class GradNodeBase {
 public:
  // Per argument, a vector of records. All that is used of a record is its first byte, the
  // stop_gradient flag, which StudyNode checks.
  paddle::small_vector<std::vector<char>, 15>& MutableOutputMeta();

  void** vtable;
};
class EagerUtils {
 public:
  static std::shared_ptr<GradNodeBase> grad_node(const paddle::Tensor&);
};
}  // namespace egr
#pragma GCC visibility pop

namespace dtx {
namespace {

using Node = egr::GradNodeBase;
using Gradients = paddle::small_vector<std::vector<paddle::Tensor>, 15>;

struct {
  void** stock_vtable = nullptr;
  void** our_vtable = nullptr;
  Gradients (*stock_call)(Node*, Gradients&, bool, bool) = nullptr;
  std::shared_ptr<Node> (*stock_copy)(const Node*) = nullptr;
  size_t context_word = 0;  // where in a node its context is
} node_class;

PyObject** Words(Node* node) { return reinterpret_cast<PyObject**>(node); }

class ContextKeeper {
 public:
  explicit ContextKeeper(Node* node)
      : slot_(Words(node) + node_class.context_word), context_(*slot_) {
    py::gil_scoped_acquire locked;
    Py_XINCREF(context_);
  }

  ~ContextKeeper() {
    py::gil_scoped_acquire locked;
    if (*slot_) {
      Py_XDECREF(context_);
    } else {
      *slot_ = context_;
    }
  }

 private:
  PyObject** slot_;
  PyObject* context_;
};

void Mend(Node* node) {
  if (node && node->vtable == node_class.stock_vtable) node->vtable = node_class.our_vtable;
}

Gradients Call(Node* node, Gradients& gradients, bool create_graph, bool is_new_grad) {
  // Only an argument's first record is checked. A pruned edge is cut too, so its gradient is
  // dropped.
  for (std::vector<char>& records : node->MutableOutputMeta()) {
    if (!records.empty()) records[0] = false;
  }
  const ContextKeeper keeper(node);
  return node_class.stock_call(node, gradients, create_graph, is_new_grad);
}

// paddle.grad runs on copies of the nodes.
std::shared_ptr<Node> Copy(const Node* node) {
  std::shared_ptr<Node> copy = node_class.stock_copy(node);
  Mend(copy.get());
  return copy;
}

Node* NodeOf(py::handle output) {
  const paddle::Tensor* tensor = TensorOrNull(output);
  return tensor ? egr::EagerUtils::grad_node(*tensor).get() : nullptr;
}

template <typename Method>
bool Wrap(std::vector<void*>& vtable, const char* name, Method ours, Method& stock) {
  for (void*& method : vtable) {
    Dl_info symbol;
    if (dladdr(method, &symbol) && symbol.dli_sname && std::strstr(symbol.dli_sname, name)) {
      stock = reinterpret_cast<Method>(std::exchange(method, reinterpret_cast<void*>(ours)));
      return true;
    }
  }
  return false;
}

// Learns the class from the node of `output`, which has this context and two arguments, of which
// only the first needs a gradient.
bool StudyNode(py::handle output, py::handle context) {
  constexpr size_t kMaxWords = 256;
  Node* node = NodeOf(output);
  Dl_info table;
  void* symbol = nullptr;
  if (!node || !dladdr1(node->vtable, &table, &symbol, RTLD_DL_SYMENT) || !symbol) return false;
  const auto& arguments = node->MutableOutputMeta();
  if (arguments.size() != 2 || arguments[0].empty() || arguments[1].empty()) return false;
  if (arguments[0][0] != 0 || arguments[1][0] != 1) return false;
  size_t& word = node_class.context_word = 0;
  while (word < kMaxWords && Words(node)[word] != context.ptr()) ++word;
  if (word == kMaxWords) return false;

  void** first = static_cast<void**>(table.dli_saddr);
  const size_t length = static_cast<ElfW(Sym)*>(symbol)->st_size / sizeof(void*);
  auto& vtable = *new std::vector<void*>(first, first + length);  // nodes may outlive this module
  if (!Wrap(vtable, "15GradNodePyLayerclE", &Call, node_class.stock_call) ||
      !Wrap(vtable, "15GradNodePyLayer4CopyE", &Copy, node_class.stock_copy)) {
    return false;
  }
  node_class.stock_vtable = node->vtable;
  node_class.our_vtable = vtable.data() + (node->vtable - first);
  return true;
}

}  // namespace

void BindAutograd(py::module_& module) {
  module.def("study_node", &StudyNode);
  module.def("mend_node", [](py::handle output) { Mend(NodeOf(output)); });
}

}  // namespace dtx

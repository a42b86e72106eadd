// Letting our PyLayer nodes take part in more than one backward.
//
// Paddle's node drops its Python context after a backward, under retain_graph=True too, and the
// next backward through it follows the null pointer. The wheel has no header from which to derive a
// better node. So each of our nodes gets a copy of the class's vtable whose call puts the context
// back. Other nodes are not touched, and nothing is assumed about the class: it is all looked up.
#include <dlfcn.h>
#include <link.h>

#include <cstring>

#include "bindings/common.h"
#include "paddle/utils/small_vector.h"

#pragma GCC visibility push(default)
namespace egr {
class GradNodeBase;
class EagerUtils {
 public:
  static std::shared_ptr<GradNodeBase> grad_node(const paddle::Tensor&);
};
}  // namespace egr
#pragma GCC visibility pop

namespace dtx {
namespace {

using Gradients = paddle::small_vector<std::vector<paddle::Tensor>, 15>;
using NodeCall = Gradients (*)(void** node, Gradients&, bool, bool);

struct PyLayerNodeClass {
  void* stock_vtable = nullptr;
  void* our_vtable = nullptr;
  NodeCall stock_call = nullptr;
  size_t context_word = 0;  // where in a node its context is
} node_class;

class ContextKeeper {
 public:
  explicit ContextKeeper(void** node)
      : slot_(reinterpret_cast<PyObject**>(node + node_class.context_word)), context_(*slot_) {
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

Gradients CallKeepingContext(void** node, Gradients& gradients, bool create_graph, bool is_new) {
  const ContextKeeper keeper(node);
  return node_class.stock_call(node, gradients, create_graph, is_new);
}

void** NodeOf(py::handle output) {
  const paddle::Tensor* tensor = TensorOrNull(output);
  return tensor ? reinterpret_cast<void**>(egr::EagerUtils::grad_node(*tensor).get()) : nullptr;
}

// Learns the class from one node, that of `output`, whose context is known.
bool StudyNode(py::handle output, py::handle context) {
  constexpr size_t kMaxWords = 256;
  void** node = NodeOf(output);
  Dl_info table;
  void* entry = nullptr;
  if (!node || !dladdr1(node[0], &table, &entry, RTLD_DL_SYMENT) || !entry) return false;
  size_t word = 0;
  while (word < kMaxWords && node[word] != context.ptr()) ++word;
  if (word == kMaxWords) return false;

  // Never freed: nodes may outlive this module.
  void** first = static_cast<void**>(table.dli_saddr);
  auto& copy = *new std::vector<void*>(
      first, first + static_cast<ElfW(Sym)*>(entry)->st_size / sizeof(void*));
  for (void*& method : copy) {
    Dl_info symbol;
    if (!dladdr(method, &symbol) || !symbol.dli_sname) continue;
    if (!std::strstr(symbol.dli_sname, "15GradNodePyLayerclE")) continue;
    node_class = {node[0], copy.data() + (static_cast<void**>(node[0]) - first),
                  reinterpret_cast<NodeCall>(method), word};
    method = reinterpret_cast<void*>(&CallKeepingContext);
    return true;
  }
  return false;
}

void KeepContext(py::handle output) {
  void** node = NodeOf(output);
  if (node && node[0] == node_class.stock_vtable) node[0] = node_class.our_vtable;
}

}  // namespace

void BindAutograd(py::module_& module) {
  module.def("study_node", &StudyNode);
  module.def("keep_context", &KeepContext);
}

}  // namespace dtx

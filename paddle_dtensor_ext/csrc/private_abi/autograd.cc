// Mending three faults of Paddle's PyLayer node, for our own nodes only.
//
// - It drops its Python context after a backward, under retain_graph=True too, and the next
//   backward through it follows the null pointer.
// - Under paddle.grad it refuses a gradient for an input that was pruned, and does not tell the
//   backward which those are. So no PyLayer with two inputs can serve paddle.grad for one.
// - It runs the hooks of its outputs, and then ignores what they return.
//
// So each of our PyLayers' nodes gets a copy of the class's vtable with some methods wrapped. What
// that needs is looked up on a real node, by StudyNode, which is this file's check at load.
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <typeinfo>
#include <unordered_set>
#include <utility>

#include "bindings/common.h"
#include "bindings/layouts.h"
#include "private_abi/grad_nodes.h"

namespace dtx {
namespace {

using Node = egr::GradNodeBase;
using egr::Gradients;
// Only ever swapped or counted, so the types of its entries do not matter.
using Hooks = std::map<int64_t, char>;

struct {
  void** stock_vtable = nullptr;
  void** our_vtable = nullptr;
  Gradients (*stock_call)(Node*, Gradients&, bool, bool) = nullptr;
  std::shared_ptr<Node> (*stock_copy)(const Node*) = nullptr;
  void (*stock_clear)(Node*) = nullptr;
  // Where in a node these are.
  size_t context_word = 0;
  size_t hooks_word = 0;
} node_class;

void**& VtableOf(Node* node) { return *reinterpret_cast<void***>(node); }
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

Hooks& HooksAt(Node* node, size_t word) { return *reinterpret_cast<Hooks*>(Words(node) + word); }

class HooksSetAside {
 public:
  explicit HooksSetAside(Node* node) : hooks_(HooksAt(node, node_class.hooks_word)) {
    hooks_.swap(aside_);
  }
  ~HooksSetAside() { hooks_.swap(aside_); }

 private:
  Hooks& hooks_;
  Hooks aside_;
};

void Mend(Node* node) {
  if (node && VtableOf(node) == node_class.stock_vtable) VtableOf(node) = node_class.our_vtable;
}

Gradients Call(Node* node, Gradients& gradients, bool create_graph, bool is_new_grad) {
  // Only an argument's first record is checked. A pruned edge is cut too, so its gradient is
  // dropped.
  for (std::vector<char>& records : node->MutableOutputMeta()) {
    if (!records.empty()) records[0] = false;
  }
  const ContextKeeper keeper(node);
  if (!HasHooks(node)) return node_class.stock_call(node, gradients, create_graph, is_new_grad);
  Gradients hooked = node->ApplyGradientHooks(gradients);
  const HooksSetAside once(node);
  return node_class.stock_call(node, hooked, create_graph, is_new_grad);
}

void Clear(Node* node) {
  node_class.stock_clear(node);
  const py::gil_scoped_acquire locked;
  if (PyObject* context = Words(node)[node_class.context_word]) {
    py::handle(context).attr("retained") = py::none();
  }
}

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
bool Wrap(void*& method, const char* name, Method ours, Method& stock) {
  Dl_info symbol;
  if (!dladdr(method, &symbol) || !symbol.dli_sname || !std::strstr(symbol.dli_sname, name)) {
    return false;
  }
  stock = reinterpret_cast<Method>(std::exchange(method, reinterpret_cast<void*>(ours)));
  return true;
}

// Learns the class from the node of `output`, which has this context and two arguments, of which
// only the first needs a gradient. `add_hook` registers a hook on `output`.
bool StudyNode(py::handle output, py::handle context, const py::function& add_hook) {
  constexpr size_t kMaxWords = 256;
  Node* node = NodeOf(output);
  Dl_info table;
  void* symbol = nullptr;
  if (!node || !dladdr1(VtableOf(node), &table, &symbol, RTLD_DL_SYMENT) || !symbol) return false;
  const auto& arguments = node->MutableOutputMeta();
  if (arguments.size() != 2 || arguments[0].empty() || arguments[1].empty()) return false;
  if (arguments[0][0] != 0 || arguments[1][0] != 1) return false;
  size_t& word = node_class.context_word = 0;
  while (word < kMaxWords && Words(node)[word] != context.ptr()) ++word;
  // The context is the first member after those of the base class.
  if (word * sizeof(void*) > sizeof(Node)) return false;

  // The hooks are in the map that is empty until one is added. The context comes after it.
  std::vector<size_t> empty_maps;
  for (size_t at = 0; at + sizeof(Hooks) / sizeof(void*) <= word; ++at) {
    const Hooks& map = HooksAt(node, at);
    if (map.empty() && map.begin() == map.end()) empty_maps.push_back(at);
  }
  add_hook();
  const auto filled = std::find_if(empty_maps.begin(), empty_maps.end(),
                                   [node](size_t at) { return HooksAt(node, at).size() == 1; });
  if (filled == empty_maps.end()) return false;
  node_class.hooks_word = *filled;

  void** first = static_cast<void**>(table.dli_saddr);
  const size_t length = static_cast<ElfW(Sym)*>(symbol)->st_size / sizeof(void*);
  auto& vtable = *new std::vector<void*>(first, first + length);  // nodes may outlive this module
  // The offset, the type and two destructors come first, and `name` last, as in grad_nodes.h.
  if (length != 8 || !Wrap(vtable[4], "15GradNodePyLayerclE", &Call, node_class.stock_call) ||
      !Wrap(vtable[5], "15GradNodePyLayer19ClearTensorWrappers", &Clear, node_class.stock_clear) ||
      !Wrap(vtable[6], "15GradNodePyLayer4CopyE", &Copy, node_class.stock_copy)) {
    return false;
  }
  node_class.stock_vtable = VtableOf(node);
  node_class.our_vtable = vtable.data() + (VtableOf(node) - first);
  return true;
}

// The same place in the graph, shape, dtype and device, without keeping the memory alive.
py::object WithoutData(py::handle object) {
  const DenseTensor& local = Local(object);
  paddle::Tensor tensor = *TensorOrNull(object);
  auto nothing = std::make_shared<phi::Allocation>(nullptr, 0, local.place());
  tensor.set_impl(
      std::make_shared<DenseTensor>(nothing, phi::DenseTensorMeta(local.dtype(), local.dims())));
  return ToPython(tensor);
}

// Whether `outputs` depend on a tensor that needs a gradient, other than through `leaves`. Both may
// hold anything. It is quick enough for every call of a mapped function.
bool ReachesOtherLeaves(const py::sequence& outputs, const py::sequence& leaves) {
  const auto node_of = [](py::handle value) {
    return TensorOrNull(value) && NeedsGradient(value.ptr()) ? NodeOf(value) : nullptr;
  };
  std::unordered_set<const Node*> seen = {nullptr};
  for (const py::object leaf : leaves) seen.insert(node_of(leaf));
  std::vector<Node*> pending;
  for (const py::object output : outputs) pending.push_back(node_of(output));
  while (!pending.empty()) {
    Node* node = pending.back();
    pending.pop_back();
    if (!seen.insert(node).second) continue;
    if (IsLeafNode(node)) return true;
    for (const auto& next : node->NextFunctions()) pending.push_back(next.get());
  }
  return false;
}

// The edge from the node of `output` to that of its first input, taken out until it is mended.
// A record of an argument holds its edge's node in a shared_ptr, which is found by its value.
class CutEdge {
 public:
  CutEdge(py::handle output, py::handle input)
      : owner_(egr::EagerUtils::grad_node(*TensorOrNull(output))) {
    std::vector<char>& records = owner_->MutableOutputMeta()[0];
    const Node* const target = NodeOf(input);
    for (size_t at = 0; target && at + sizeof(edge_) <= records.size(); at += sizeof(void*)) {
      auto* candidate = reinterpret_cast<std::shared_ptr<Node>*>(&records[at]);
      if (candidate->get() != target) continue;
      (slot_ = candidate)->swap(edge_);
      return;
    }
  }

  void Mend() {
    if (slot_) std::exchange(slot_, nullptr)->swap(edge_);
  }

 private:
  std::shared_ptr<Node> owner_, edge_;
  std::shared_ptr<Node>* slot_ = nullptr;
};

}  // namespace

bool HasHooks(Node* node) { return !HooksAt(node, node_class.hooks_word).empty(); }

bool IsLeafNode(Node* node) { return std::strstr(typeid(*node).name(), "GradNodeAccumulation"); }

void BindAutograd(py::module_& module) {
  module.def("without_data", &WithoutData);
  module.def("node_address",
             [](py::handle tensor) { return reinterpret_cast<uintptr_t>(NodeOf(tensor)); });
  py::class_<CutEdge>(module, "cut_edge", py::module_local())
      .def(py::init<py::handle, py::handle>())
      .def("mend", &CutEdge::Mend);
  module.def("reaches_other_leaves", &ReachesOtherLeaves);
  module.def("study_node", &StudyNode);
  module.def("mend_node", [](py::handle output) { Mend(NodeOf(output)); });
}

}  // namespace dtx

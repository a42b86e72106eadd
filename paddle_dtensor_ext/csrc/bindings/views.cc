// Half of a model's operators make a view, and few views ever meet a write. So a record is cheap
// to make, and is searched for only then.
#include "bindings/views.h"

#include <list>
#include <unordered_map>

#include "bindings/releasing.h"

namespace dtx {
namespace {

struct View {
  // Its turn to go may come without the GIL.
  ~View() {
    const py::gil_scoped_acquire locked;
    link = py::object();
  }

  paddle::Tensor base;
  py::object link;
  std::weak_ptr<phi::TensorBase> own;
  // Null once the record is forgotten.
  const phi::TensorBase* identity;
  bool is_stale = false;
};

// Under the GIL, oldest first.
auto& live_views = *new std::list<std::shared_ptr<View>>;

// In how many of those each tensor is the view or the base. Every in-place operator asks.
auto& link_counts = *new std::unordered_map<const phi::TensorBase*, int>;

void CountLinks(const View& view, int change) {
  if (!view.identity) return;
  for (const phi::TensorBase* end : {view.identity, &std::as_const(*view.base.impl())}) {
    if (!(link_counts[end] += change)) link_counts.erase(end);
  }
}

void Unlink(View& view) {
  CountLinks(view, -1);
  view.identity = nullptr;
}

template <typename Test>
std::vector<std::shared_ptr<View>> ViewsWhere(Test test) {
  std::vector<std::shared_ptr<View>> found;
  for (const auto& view : live_views) {
    if (view->identity && test(*view)) found.push_back(view);
  }
  return found;
}

}  // namespace

void RecordView(py::handle view, py::handle base, py::object link) {
  std::shared_ptr<phi::TensorBase> owner = TensorOf(view).impl();
  phi::TensorBase* const identity = owner.get();
  const auto entry = live_views.insert(
      live_views.end(),
      std::shared_ptr<View>(new View{paddle::Tensor(TensorOf(base).impl()), link, {}, identity}));
  auto release = [owner = std::move(owner), entry](phi::TensorBase*) mutable {
    owner.reset();
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire locked;
    // Its base may be a view too, which must find the list in order when it goes.
    std::shared_ptr<View> last = std::move(*entry);
    live_views.erase(entry);
    Unlink(*last);
    ReleaseInTurn(std::move(last));
  };
  TensorOf(view).set_impl(std::shared_ptr<phi::TensorBase>(identity, std::move(release)));
  (*entry)->own = TensorOf(view).impl();
  CountLinks(**entry, 1);
}

bool IsLinked(py::handle tensor) { return link_counts.count(TensorOf(tensor).impl().get()); }

void BindViews(py::module_& module) {
  module.def("is_linked", &IsLinked);
  // Those of the values that are linked, each with the count of writes to its shard.
  module.def("linked_versions", [](const py::sequence& values) {
    py::list found;
    for (const py::object value : values) {
      if (!DistOrNull(value) || !IsLinked(value)) continue;
      found.append(py::make_tuple(value, Local(value).InplaceVersionCounter().CurrentVersion()));
    }
    return found;
  });
  py::class_<View, std::shared_ptr<View>>(module, "View", py::module_local())
      .def_readonly("link", &View::link)
      .def_readwrite("is_stale", &View::is_stale)
      .def_property(
          "base", [](const View& view) { return ToPython(view.base.impl()); },
          [](View& view, py::handle base) {
            const paddle::Tensor former =
                view.base;  // it may be a view, which goes only once the counts are right
            const paddle::Tensor heir(TensorOf(base).impl());
            CountLinks(view, -1);
            view.base = heir;
            CountLinks(view, 1);
          })
      .def("tensor",
           [](const View& view) -> py::object {
             auto impl = view.own.lock();
             return impl ? ToPython(std::move(impl)) : py::none();
           })
      .def("forget", [](View& view) {
        Unlink(view);
        view.base = paddle::Tensor();
      });
  module.def("record_view", &RecordView);
  module.def("views_over", [](py::handle tensor) {
    const phi::TensorBase* identity = TensorOf(tensor).impl().get();
    return ViewsWhere([=](const View& view) { return view.base.impl().get() == identity; });
  });
  module.def("as_view", [](py::handle tensor) {
    if (!IsLinked(tensor)) return std::shared_ptr<View>();
    const phi::TensorBase* identity = TensorOf(tensor).impl().get();
    const auto found = ViewsWhere([=](const View& view) { return view.identity == identity; });
    return found.empty() ? nullptr : found.back();
  });
}

}  // namespace dtx

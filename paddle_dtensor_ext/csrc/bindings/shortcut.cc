// Operands to pieces, the kernel, and pieces to results. The route does any part that needs more
// than a change of label, or that is not as it was the first time.
#include "bindings/shortcut.h"

#include "bindings/arguments.h"
#include "bindings/memory.h"
#include "bindings/passage.h"
#include "bindings/views.h"

namespace dtx {
namespace {

// One operand or result.
struct Crossing {
  Crossing(std::shared_ptr<Spec> spec, int dtype, py::object passage, py::object link)
      : spec(std::move(spec)),
        dtype(static_cast<phi::DataType>(dtype)),
        passage(passage),
        link(std::move(link)),
        held(passage.cast<Passage*>()) {}

  // Null if the piece is not the shard itself.
  std::shared_ptr<const Spec> spec;
  phi::DataType dtype;
  // None without a gradient; and unless it is a view of the first operand.
  py::object passage, link;
  Passage* held;
};

using Pieces = paddle::small_vector<py::object, 8>;

struct Shortcut {
  py::object kernel;
  // None, or the kernel's arguments after its one piece.
  py::object attributes;
  std::vector<Crossing> operands, results;
  bool has_one_result;
  // The operands that the kernel overwrites in their shards. Then there are no other results.
  std::vector<size_t> written;

  py::object PieceOf(py::handle route, size_t at, PyObject* operand) const {
    const Crossing& crossing = operands[at];
    const DenseTensor& local = Local(operand);
    if (!crossing.spec || !crossing.spec->Fits(local) ||
        (crossing.held && IsUnenteredLeaf(operand, *crossing.held))) {
      return route.attr("piece_at")(at, py::handle(operand));
    }
    py::object piece = AliasOf(local);
    if (crossing.held) Cross(operand, piece, crossing.passage, *crossing.held);
    return piece;
  }

  py::object Run(const Pieces& pieces, PyObject* arguments, PyObject* keywords) const {
    if (!attributes.is_none()) return kernel(pieces[0], *attributes);
    size_t next = 0;
    const auto [positional, named] =
        ReplacedCall(arguments, keywords, [&](PyObject*) { return pieces[next++]; });
    return Checked(PyObject_Call(kernel.ptr(), positional.ptr(), named.ptr()));
  }

  // Null if `piece` is not what `crossing` expects.
  static py::object Result(const Crossing& crossing, py::handle piece, PyObject* first,
                           py::handle first_piece) {
    const DenseTensor* dense = DenseOrNull(piece);
    if (!dense || !crossing.spec->Fits(*dense) || dense->dtype() != crossing.dtype) return {};
    const bool is_view = dense->Holder() == Local(first_piece).Holder() && IsDist(first);
    if (is_view == crossing.link.is_none() || NeedsGradient(piece) != !!crossing.held) return {};
    auto dist = crossing.spec->Labelled(*dense);
    if (!dist) dist = crossing.spec->Labelled(Packed(*dense));
    py::object result = ToPython(std::move(dist));
    if (crossing.held) Cross(piece, result, crossing.passage, *crossing.held);
    if (is_view) RecordView(result, first, crossing.link);
    return result;
  }

  py::object Results(py::handle found, PyObject* first, py::handle first_piece) const {
    if (has_one_result) return Result(results[0], found, first, first_piece);
    const bool is_list = PyList_CheckExact(found.ptr());
    if (!(is_list || PyTuple_CheckExact(found.ptr())) || py::len(found) != results.size())
      return {};
    py::tuple all(results.size());
    for (size_t at = 0; at < results.size(); ++at) {
      py::object one = Result(results[at], Items(found.ptr()).first[at], first, first_piece);
      if (!one) return {};
      all[at] = one;
    }
    return is_list ? py::object(py::list(all)) : all;
  }

  // `found`, with each overwritten operand in its piece's place. Null if there is more to do.
  py::object Overwritten(py::handle found, const Operands& given, const Pieces& pieces) const {
    for (size_t at : written) {
      const DenseTensor &piece = Local(pieces[at]), &shard = Local(given[at]);
      const bool is_shard = piece.Holder() == shard.Holder() && piece.meta() == shard.meta();
      if (!is_shard || IsLinked(given[at])) return {};
    }
    bool is_complete = true;
    auto operand_for = [&](PyObject* result) {
      for (size_t at : written) {
        if (TensorIn(result).impl() == TensorIn(pieces[at].ptr()).impl()) {
          return py::reinterpret_borrow<py::object>(given[at]);
        }
      }
      is_complete = is_complete && !(DenseOrNull(result) && HasData(Local(result)));
      return py::reinterpret_borrow<py::object>(result);
    };
    py::object results = Replaced(found.ptr(), 0, operand_for);
    return is_complete ? results : py::object();
  }
};

}  // namespace

py::object TakeShortcut(py::handle held, py::handle route, const Operands& operands,
                        PyObject* arguments, PyObject* keywords) {
  const auto& shortcut = *static_cast<Shortcut*>(PyCapsule_GetPointer(held.ptr(), nullptr));
  Pieces pieces;
  for (size_t at = 0; at < operands.size(); ++at) {
    pieces.push_back(shortcut.PieceOf(route, at, operands[at]));
  }
  const py::object found = shortcut.Run(pieces, arguments, keywords);
  py::object results = shortcut.written.empty() ? shortcut.Results(found, operands[0], pieces[0])
                                                : shortcut.Overwritten(found, operands, pieces);
  if (results) return results;
  return route.attr("results_of")(found, ListOf(operands), ListOf(pieces), py::handle(arguments),
                                  DictOf(keywords));
}

void BindShortcut(py::module_& module) {
  py::class_<Crossing>(module, "Crossing", py::module_local())
      .def(py::init<std::shared_ptr<Spec>, int, py::object, py::object>());
  // A capsule, since it is opened on every call, and pybind's casts look up the type.
  module.def("shortcut", [](py::object kernel, py::object attributes,
                            std::vector<Crossing> operands, std::vector<Crossing> results,
                            bool has_one_result, std::vector<size_t> written) {
    return py::capsule(new Shortcut{kernel, attributes, operands, results, has_one_result, written},
                       [](void* shortcut) { delete static_cast<Shortcut*>(shortcut); });
  });
}

}  // namespace dtx

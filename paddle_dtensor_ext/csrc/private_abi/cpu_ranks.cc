// What we change inside Paddle's libraries, so that CPU ranks can rehearse a GPU job.
#include <algorithm>

#include "bindings/layouts.h"
#include "paddle/phi/core/distributed/auto_parallel/reshard/reshard_function_registry.h"
#include "paddle/phi/core/enforce.h"
#include "private_abi/call_entries.h"

namespace dtx {
namespace {

// The reshards that operators make on their own. Paddle's have no CPU kernel for all-to-all and
// reduce-scatter, hang on an empty shard, and sum float16 to infinity; this one calls Python.
class HostReshard final : public phi::distributed::ReshardFunction {
  using Attr = phi::distributed::TensorDistAttr;

 public:
  explicit HostReshard(py::object move) : move_(move.release()) {}

  // Every rank of the mesh must give the same answer.
  bool IsSuitable(const DistTensor& in, const Attr& to) override {
    const Attr& from = in.dist_attr();
    if (from.process_mesh() != to.process_mesh() || !OnHost(in.value())) return false;
    if (!Describes(from, in.dims()) || !Describes(to, in.dims())) return false;
    const auto before = phi::distributed::ToPlacements(from);
    const auto after = phi::distributed::ToPlacements(to);
    if (before.size() != after.size()) return false;
    for (size_t axis = 0; axis < before.size(); ++axis) {
      if (before[axis]->is_replicated()) continue;
      if (!(*before[axis] == *after[axis])) return true;
      if (SplitFactorIn(from, axis) != SplitFactorIn(to, axis)) return true;
    }
    return false;
  }

  // `out` may be `in`.
  void Eval(phi::DeviceContext*, const DistTensor& in, const Attr& to, DistTensor* out) override {
    const phi::DDim dims = in.dims();
    auto source = std::make_shared<DistTensor>(dims, in.dist_attr());
    *source->unsafe_mutable_value() = in.value();
    DenseTensor value;
    std::string failure;
    {
      py::gil_scoped_acquire gil;
      try {
        value = Local(move_(ToPython(source), ToPython(std::make_shared<DistTensor>(dims, to))));
      } catch (const py::error_already_set& error) {
        failure = py::repr(error.value());
      }
    }
    // Paddle ends the process on any exception but its own.
    if (!failure.empty()) PADDLE_THROW(phi::errors::PreconditionNotMet("%s", failure));
    SetValue(out, value);
    SetDistProps(out, dims, to);
  }

  std::string Name() override { return "HostReshard"; }

 private:
  static bool OnHost(const DenseTensor& value) {
    if (!value.Holder()) return true;
    const phi::AllocationType type = value.Holder()->place().GetType();
    return type == phi::AllocationType::CPU || type == phi::AllocationType::UNDEFINED;
  }

  static bool Describes(const Attr& attr, const phi::DDim& dims) {
#if DTX_PADDLE_VERSION >= 30200
    const size_t count = attr.multi_dims_mapping().size();
#else
    const size_t count = attr.dims_mapping().size();
#endif
    return static_cast<int>(count) == dims.size() &&
           std::all_of(dims.Get(), dims.Get() + count, [](int64_t size) { return size >= 0; });
  }

  // Never released: Paddle destroys its list after Python has ended.
  py::handle move_;
};

void SetHostReshard(py::object move) {
  auto& functions = phi::distributed::GetReshardFunctionList();
  const auto is_ours = [](const auto& function) { return function->Name() == "HostReshard"; };
  functions.erase(std::remove_if(functions.begin(), functions.end(), is_ours), functions.end());
  if (!move.is_none()) functions.insert(functions.begin(), std::make_unique<HostReshard>(move));
}

// An operator on a rank outside its mesh asks GetDefaultPlace where its result would be. In a CPU
// build that reads the first of no custom devices, and crashes. Paddle offers no hook, so the
// entries through which its libraries call that function are pointed at this one.
constexpr char kDefaultPlaceSymbol[] = "_ZN3phi11distributed15GetDefaultPlaceEv";

phi::Place HostPlace() { return phi::Place(phi::AllocationType::CPU); }

// Found once, since the search reads 40 MiB of symbol tables.
const std::vector<CallEntry>& CallEntries() {
  static const auto entries = FindCallEntries(kDefaultPlaceSymbol);
  return entries;
}

void DefaultToHost(bool enable) {
  for (const CallEntry& entry : CallEntries()) {
    entry.Write(enable ? reinterpret_cast<void*>(&HostPlace) : entry.original);
  }
}

// A CUDA build has a default place, and needs no other.
bool CanRedirectDefaultPlace() { return DTX_CUDA_BUILD || !CallEntries().empty(); }

}  // namespace

void BindCpuRanks(py::module_& module) {
  CheckAtLoad(module, "GetDefaultPlace is called through a table", &CanRedirectDefaultPlace);
  module.def("set_host_reshard", &SetHostReshard);
  module.def("default_to_host", &DefaultToHost);
}

}  // namespace dtx

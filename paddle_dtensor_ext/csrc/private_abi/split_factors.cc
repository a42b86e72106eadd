// Paddle adds up gradients, and casts them to master gradients, in C++ and so past the gate. Its
// sharding rules drop a split factor from the label and leave the data as it is. These put it back.
#include <dlfcn.h>

#include <algorithm>

#include "bindings/common.h"
#include "private_abi/call_entries.h"

#if DTX_PADDLE_VERSION >= 30200
#include "paddle/phi/core/distributed/auto_parallel/dist_meta_tensor.h"
#include "paddle/phi/core/distributed/type_defs.h"
#endif

namespace dtx {
namespace {

#if DTX_PADDLE_VERSION >= 30200
using phi::distributed::DistMetaTensor;
using phi::distributed::SpmdInfo;
using phi::distributed::TensorDistAttr;

// The dim that `axis` splits, counted from the right, and then all axes of that dim.
Sizes SplitBy(const TensorDistAttr& attr, int64_t axis) {
  const auto& mapping = attr.multi_dims_mapping();
  for (size_t dim = 0; dim < mapping.size(); ++dim) {
    if (std::count(mapping[dim].begin(), mapping[dim].end(), axis) == 0) continue;
    Sizes split = mapping[dim];
    split.insert(split.begin(), mapping.size() - dim);
    return split;
  }
  return {};
}

// The mesh axis that has a split factor, or -1.
int64_t FactorAxis(const TensorDistAttr& attr) {
  for (int64_t axis = 0; axis < attr.process_mesh().ndim(); ++axis) {
    if (attr.get_split_factor(axis) > 1 && !SplitBy(attr, axis).empty()) return axis;
  }
  return -1;
}

void MakeWhole(TensorDistAttr& attr) {
  attr.set_dims_mapping(std::vector<Sizes>(attr.multi_dims_mapping().size()));
  for (int64_t axis = 0; axis < attr.process_mesh().ndim(); ++axis) attr.clear_split_factor(axis);
}

DistMetaTensor Whole(const DistMetaTensor& x) {
  TensorDistAttr attr = x.dist_attr();
  MakeWhole(attr);
  return {x.dims(), attr};
}

// Where the rule would cut the fused dim anew, the operands are gathered instead.
SpmdInfo WithFactorOf(const TensorDistAttr& given, SpmdInfo info) {
  const int64_t axis = FactorAxis(given);
  if (axis < 0) return info;
  std::vector<TensorDistAttr*> chosen;
  for (auto* side : {&info.first, &info.second}) {
    for (auto& attr : *side) chosen.push_back(&paddle::get<TensorDistAttr>(attr));
  }
  const bool stays = std::all_of(chosen.begin(), chosen.end(), [&](const TensorDistAttr* attr) {
    return SplitBy(*attr, axis) == SplitBy(given, axis);
  });
  for (TensorDistAttr* attr : chosen) {
    if (stays) {
      attr->set_split_factor(axis, given.get_split_factor(axis));
    } else {
      MakeWhole(*attr);
    }
  }
  return info;
}

bool ChunksLineUp(const TensorDistAttr& x, const TensorDistAttr& y) {
  const int64_t axis = FactorAxis(x);
  if (axis != FactorAxis(y)) return false;
  return axis < 0 || (x.get_split_factor(axis) == y.get_split_factor(axis) &&
                      SplitBy(x, axis) == SplitBy(y, axis));
}

// One of Paddle's rules. It is looked up by name, since a call from here would be redirected too.
struct StockRule {
  explicit StockRule(const char* symbol) : entries(FindCallEntries(symbol)) {
    for (const CallEntry& entry : entries) {
      Dl_info caller;
      if (function || !dladdr(entry.address, &caller)) continue;
      if (void* library = dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD)) {
        function = dlsym(library, symbol);
      }
    }
  }

  void Redirect(void* target) const {
    if (!function) return;
    for (const CallEntry& entry : entries) entry.Write(target ? target : entry.original);
  }

  std::vector<CallEntry> entries;
  void* function = nullptr;
};

const StockRule& StockAddRule() {
  static const StockRule rule(
      "_ZN3phi11distributed26ElementwiseBinaryInferSpmdERKNS0_14DistMetaTensorES3_");
  return rule;
}

const StockRule& StockCastRule() {
  static const StockRule rule(
      "_ZN3phi11distributed13CastInferSpmdERKNS0_14DistMetaTensorENS_8DataTypeE");
  return rule;
}

SpmdInfo AddRule(const DistMetaTensor& x, const DistMetaTensor& y) {
  const auto stock = reinterpret_cast<decltype(&AddRule)>(StockAddRule().function);
  if (!ChunksLineUp(x.dist_attr(), y.dist_attr())) return stock(Whole(x), Whole(y));
  return WithFactorOf(x.dist_attr(), stock(x, y));
}

SpmdInfo CastRule(const DistMetaTensor& x, phi::DataType dtype) {
  const auto stock = reinterpret_cast<decltype(&CastRule)>(StockCastRule().function);
  return WithFactorOf(x.dist_attr(), stock(x, dtype));
}
#endif

// runtime/split_factors.py checks that it took effect.
void KeepSplitFactors([[maybe_unused]] bool enable) {
#if DTX_PADDLE_VERSION >= 30200
  StockAddRule().Redirect(enable ? reinterpret_cast<void*>(&AddRule) : nullptr);
  StockCastRule().Redirect(enable ? reinterpret_cast<void*>(&CastRule) : nullptr);
#endif
}

}  // namespace

void BindSplitFactors(py::module_& module) { module.def("keep_split_factors", &KeepSplitFactors); }

}  // namespace dtx

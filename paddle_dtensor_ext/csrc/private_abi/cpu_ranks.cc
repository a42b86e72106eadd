// What we change inside Paddle's libraries, so that CPU ranks can rehearse a GPU job.
#include <elf.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "bindings/common.h"
#include "paddle/phi/core/distributed/auto_parallel/reshard/reshard_function_registry.h"
#include "paddle/phi/core/enforce.h"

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
    if (IsStrided(before) || IsStrided(after) || before.size() != after.size()) return false;
    for (size_t axis = 0; axis < before.size(); ++axis) {
      if (!before[axis]->is_replicated() && !(*before[axis] == *after[axis])) return true;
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

  static bool IsStrided(const phi::distributed::Placements& placements) {
#if DTX_PADDLE_VERSION >= 30200
    for (const auto& placement : placements) {
      if (!placement->is_shard()) continue;
      if (static_cast<phi::distributed::Shard&>(*placement).get_split_factor() != 1) return true;
    }
#endif
    return false;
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

struct CallEntry {
  void** address;
  void* original;
  bool read_only;

  void Write(void* target) const {
    const auto size = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
    void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) & ~(size - 1));
    if (read_only && mprotect(page, size, PROT_READ | PROT_WRITE) != 0) return;
    *address = target;
    if (read_only) mprotect(page, size, PROT_READ);
  }
};

int CollectCallEntries(dl_phdr_info* library, size_t, void* found) {
  const ElfW(Addr) base = library->dlpi_addr;
  const ElfW(Addr) page_mask = ~static_cast<ElfW(Addr)>(sysconf(_SC_PAGESIZE) - 1);
  const ElfW(Dyn)* dynamic = nullptr;
  ElfW(Addr) read_only_start = 0, read_only_end = 0;
  for (int index = 0; index < library->dlpi_phnum; ++index) {
    const ElfW(Phdr) & segment = library->dlpi_phdr[index];
    const ElfW(Addr) start = base + segment.p_vaddr;
    if (segment.p_type == PT_DYNAMIC) dynamic = reinterpret_cast<const ElfW(Dyn)*>(start);
    if (segment.p_type != PT_GNU_RELRO) continue;
    read_only_start = start & page_mask;
    read_only_end = (start + segment.p_memsz) & page_mask;
  }
  ElfW(Xword) tags[DT_JMPREL + 1] = {};
  for (; dynamic && dynamic->d_tag != DT_NULL; ++dynamic) {
    if (dynamic->d_tag >= 0 && dynamic->d_tag <= DT_JMPREL)
      tags[dynamic->d_tag] = dynamic->d_un.d_val;
  }
  if (!tags[DT_JMPREL] || tags[DT_PLTREL] != DT_RELA) return 0;
  // Some loaders turn these offsets into addresses, and some do not.
  const auto address_of = [&](int tag) { return tags[tag] < base ? tags[tag] + base : tags[tag]; };
  const auto* calls = reinterpret_cast<const ElfW(Rela)*>(address_of(DT_JMPREL));
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(address_of(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address_of(DT_STRTAB));
  for (size_t index = 0; index < tags[DT_PLTRELSZ] / sizeof(*calls); ++index) {
    const char* name = names + symbols[ELF64_R_SYM(calls[index].r_info)].st_name;
    if (std::strcmp(name, kDefaultPlaceSymbol) != 0) continue;
    const ElfW(Addr) at = base + calls[index].r_offset;
    void** address = reinterpret_cast<void**>(at);
    static_cast<std::vector<CallEntry>*>(found)->push_back(
        {address, *address, read_only_start <= at && at < read_only_end});
  }
  return 0;
}

// Found once, since the search reads 40 MiB of symbol tables.
const std::vector<CallEntry>& CallEntries() {
  static const auto entries = [] {
    std::vector<CallEntry> found;
    dl_iterate_phdr(&CollectCallEntries, &found);
    return found;
  }();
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

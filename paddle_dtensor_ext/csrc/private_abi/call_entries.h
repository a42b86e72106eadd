// The table entries through which Paddle's libraries call one of their functions.
#pragma once

#include <elf.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <vector>

namespace dtx {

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

struct CallSearch {
  const char* symbol;
  std::vector<CallEntry> found;
};

inline int CollectCallEntries(dl_phdr_info* library, size_t, void* state) {
  CallSearch& search = *static_cast<CallSearch*>(state);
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
    if (std::strcmp(name, search.symbol) != 0) continue;
    const ElfW(Addr) at = base + calls[index].r_offset;
    void** address = reinterpret_cast<void**>(at);
    search.found.push_back({address, *address, read_only_start <= at && at < read_only_end});
  }
  return 0;
}

inline std::vector<CallEntry> FindCallEntries(const char* symbol) {
  CallSearch search{symbol, {}};
  dl_iterate_phdr(&CollectCallEntries, &search);
  return search.found;
}

}  // namespace dtx

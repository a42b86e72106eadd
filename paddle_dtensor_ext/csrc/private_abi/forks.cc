// Paddle keeps memory statistics per thread, in a table that points into each thread's own storage.
// A fork loses the other threads and keeps their entries, so its next thread corrupts the heap.
//
// The table is private, and its header needs glog, which the wheel lacks. So it is restated here.
#include <shared_mutex>
#include <thread>
#include <unordered_map>

#include "bindings/common.h"

namespace dtx {

// phi::ThreadDataRegistry::ThreadDataRegistryImpl
struct ThreadTable {
  std::shared_mutex lock;
  std::unordered_map<uint64_t, void*> entries;
};

#define DTX_THREAD_TABLE(name, statistic)                                               \
  extern ThreadTable* name asm("_ZZN3phi18ThreadDataRegistryIN6paddle6memory" statistic \
                               "EE11GetInstanceEvE8instance")                           \
      __attribute__((weak, visibility("default")))
DTX_THREAD_TABLE(allocated_by_thread, "24HostMemoryStatAllocated0");
DTX_THREAD_TABLE(reserved_by_thread, "23HostMemoryStatReserved0");

namespace {

// Only for a new fork, whose one thread is the caller.
void ForgetOtherThreads() {
  const uint64_t own = std::hash<std::thread::id>()(std::this_thread::get_id());
  for (ThreadTable** table : {&allocated_by_thread, &reserved_by_thread}) {
    if (!table || !*table) continue;
    new (&(*table)->lock) std::shared_mutex;  // a lost thread may have held it
    auto& entries = (*table)->entries;
    for (auto entry = entries.begin(); entry != entries.end();) {
      entry = entry->first == own ? std::next(entry) : entries.erase(entry);
    }
  }
}

// This follows no pointer of the map, which a wrong offset could have produced.
bool TablesFit() {
  for (ThreadTable** table : {&allocated_by_thread, &reserved_by_thread}) {
    if (table && *table && (*table)->entries.max_load_factor() != 1.0f) return false;
  }
  return true;
}

}  // namespace

void BindForks(py::module_& module) {
  CheckAtLoad(module, "a table of memory statistics is a lock and a hash map", &TablesFit);
  module.def("forget_other_threads", &ForgetOtherThreads);
}

}  // namespace dtx

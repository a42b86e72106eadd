// Freeing objects that own each other in a chain, which recursion would overflow the stack on.
#pragma once

#include <memory>
#include <vector>

namespace dtx {

// Drops the reference now, or inside another such release, once that has ended.
inline void ReleaseInTurn(std::shared_ptr<void> object) {
  static thread_local std::vector<std::shared_ptr<void>>* waiting = nullptr;
  if (waiting) return waiting->push_back(std::move(object));
  std::vector<std::shared_ptr<void>> later;
  waiting = &later;
  for (object.reset(); !later.empty(); object.reset()) {
    object = std::move(later.back());
    later.pop_back();
  }
  waiting = nullptr;
}

// A pointer to `object` whose last copy releases it in turn.
template <typename T>
std::shared_ptr<T> ReleasedInTurn(std::shared_ptr<T> object) {
  T* const pointer = object.get();
  return {pointer, [owner = std::move(object)](T*) mutable { ReleaseInTurn(std::move(owner)); }};
}

}  // namespace dtx

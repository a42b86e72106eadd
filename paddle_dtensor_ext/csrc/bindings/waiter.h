// Runs a call that blocks on another thread, so that Python's signal handlers can run meanwhile.
#pragma once

#include <condition_variable>
#include <future>
#include <mutex>
#include <thread>

#include "bindings/common.h"

namespace dtx {

// Never delete one, since its thread runs until the process ends.
class Waiter {
 public:
  // `call` must own all that it uses. If a handler raises, it goes on without us, and `is_busy`
  // stays true.
  template <typename Call>
  void Run(Call call) {
    std::packaged_task<void()> task(std::move(call));
    std::future<void> done = task.get_future();
    is_busy = true;
    {
      const std::lock_guard lock(mutex_);
      task_ = std::move(task);
      if (!std::exchange(has_thread_, true)) std::thread([this] { Serve(); }).detach();
    }
    posted_.notify_one();
    while (!WaitBriefly(done)) {
      if (PyErr_CheckSignals() < 0) throw py::error_already_set();
    }
    is_busy = false;
    done.get();
  }

  // Read and written under the GIL.
  bool is_busy = false;

 private:
  static bool WaitBriefly(const std::future<void>& done) {
    const py::gil_scoped_release unlocked;
    return done.wait_for(std::chrono::milliseconds(20)) == std::future_status::ready;
  }

  [[noreturn]] void Serve() {
    while (true) {
      std::unique_lock lock(mutex_);
      posted_.wait(lock, [this] { return task_.valid(); });
      std::packaged_task<void()> task = std::move(task_);
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::packaged_task<void()> task_;
  bool has_thread_ = false;
};

}  // namespace dtx

// Ends the process when a call to NCCL is not done in time.
//
// NCCL's kernels wait for a dead peer forever, and the host then blocks in some later call of
// Paddle's, holding the GIL. So only a native thread can notice, and no exception can be raised.
#include <dlfcn.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <deque>
#include <mutex>
#include <thread>

#include "bindings/common.h"

namespace dtx {
namespace {

// The CUDA driver's events, found at run time so that building needs no toolkit.
struct Driver {
  static constexpr int kNotReady = 600;
  static constexpr unsigned kNoTiming = 2;
  static constexpr int kRelaxedCapture = 2;

  explicit Driver(const std::string& name) : library(dlopen(name.c_str(), RTLD_NOW)) {}

  template <typename... Arguments>
  auto Find(const char* name) -> int (*)(Arguments...) {
    void* function = library ? dlsym(library, name) : nullptr;
    if (!function)
      Raise("SetupError", std::string("the CUDA driver lacks ") + name + ". Update it.");
    return reinterpret_cast<int (*)(Arguments...)>(function);
  }

  void* library;
  int (*create)(void**, unsigned) = Find<void**, unsigned>("cuEventCreate");
  int (*record)(void*, void*) = Find<void*, void*>("cuEventRecord");
  int (*query)(void*) = Find<void*>("cuEventQuery");
  int (*destroy)(void*) = Find<void*>("cuEventDestroy_v2");
  int (*is_capturing)(void*, int*) = Find<void*, int*>("cuStreamIsCapturing");
  int (*exchange_capture_mode)(int*) = Find<int*>("cuThreadExchangeStreamCaptureMode");
};

class Watchdog {
 public:
  explicit Watchdog(const std::string& driver) : driver_(driver) {
    std::thread([this] { Watch(); }).detach();
  }

  // Before the call, as connecting to a peer blocks the host.
  void Begin(double seconds, std::string message) {
    std::lock_guard lock(mutex_);
    calls_.push_back({Clock::now(), seconds, std::move(message)});
  }

  // After it. The call is done once `stream` gets here.
  void End(uintptr_t handle) {
    void *stream = reinterpret_cast<void*>(handle), *event = nullptr;
    int capturing = 0;
    // A call that is captured into a CUDA graph does not run now.
    if (driver_.is_capturing(stream, &capturing) == 0 && !capturing &&
        driver_.create(&event, Driver::kNoTiming) == 0) {
      driver_.record(event, stream);
    }
    std::lock_guard lock(mutex_);
    for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
      if (!call->enqueued) {
        call->enqueued = true;
        call->event = event;
        return;
      }
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Call {
    Clock::time_point start;
    double seconds;
    std::string message;
    bool enqueued = false;
    void* event = nullptr;
  };

  bool IsDone(const Call& call) const {
    return call.enqueued && (!call.event || driver_.query(call.event) != Driver::kNotReady);
  }

  [[noreturn]] void Watch() {
    // Otherwise a query from here would spoil a capture in the "global" mode on any other thread.
    int mode = Driver::kRelaxedCapture;
    driver_.exchange_capture_mode(&mode);
    // The host may run far ahead of the stream, so a call's time counts from the one before it.
    Clock::time_point progress;
    while (true) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      std::lock_guard lock(mutex_);
      for (; !calls_.empty() && IsDone(calls_.front()); calls_.pop_front()) {
        if (calls_.front().event) driver_.destroy(calls_.front().event);
        progress = Clock::now();
      }
      if (calls_.empty()) continue;
      const Call& call = calls_.front();
      const std::chrono::duration<double> waited = Clock::now() - std::max(call.start, progress);
      if (waited.count() > call.seconds) {
        std::fprintf(stderr, "%s\n", call.message.c_str());
        _exit(1);
      }
    }
  }

  Driver driver_;
  std::mutex mutex_;
  std::deque<Call> calls_;
};

}  // namespace

void BindWatchdog(py::module_& module) {
  // Never deleted, as its thread runs until the process ends.
  py::class_<Watchdog, std::unique_ptr<Watchdog, py::nodelete>>(module, "Watchdog",
                                                                py::module_local())
      .def(py::init<const std::string&>())
      .def("begin", &Watchdog::Begin)
      .def("end", &Watchdog::End);
}

}  // namespace dtx

// Paddle's gloo communicators, reached below its ProcessGroupGloo.
//
// That class meets under the same store keys for every group, so two groups that form at once
// pair the wrong ranks. The communicator inside it has keys of its own. Its send blocks until it is
// received, which leaves one direction of a link idle, so messages use gloo's buffers directly.
#include <sched.h>

#include <chrono>
#include <deque>

#include "bindings/common.h"
#include "bindings/waiter.h"

// The manager's singleton must resolve to Paddle's copy, which hidden visibility would prevent.
#pragma GCC visibility push(default)
#define PADDLE_WITH_GLOO
#include "paddle/phi/core/distributed/comm_context_manager.h"
#undef PADDLE_WITH_GLOO
#include "paddle/phi/core/distributed/store/store.h"

// The wheel exports these classes but lacks gloo's headers, without which Paddle's cannot be used.
namespace gloo {
namespace transport {
class UnboundBuffer {
 public:
  virtual ~UnboundBuffer() = 0;
};
namespace tcp {
// Paddle makes no other transport's. The arguments are the peer, the slot, an offset and a count.
class UnboundBuffer : public transport::UnboundBuffer {
 public:
  void send(int, uint64_t, size_t, size_t);
  void recv(int, uint64_t, size_t, size_t);
  bool waitSend(int*, std::chrono::milliseconds);
  bool waitRecv(int*, std::chrono::milliseconds);
};
}  // namespace tcp
}  // namespace transport

class Context {
 public:
  std::unique_ptr<transport::UnboundBuffer> createUnboundBuffer(void*, size_t);
  std::chrono::milliseconds getTimeout() const;
  void setTimeout(std::chrono::milliseconds);
};
}  // namespace gloo

namespace phi::distributed {
class GlooCommContext final : public CommContext {
 public:
  void AllGather(DenseTensor*, const DenseTensor&, uint32_t);
  void AllReduce(DenseTensor*, const DenseTensor&, int, uint32_t);

  std::shared_ptr<gloo::Context> context;
};
}  // namespace phi::distributed
#pragma GCC visibility pop

namespace dtx {

extern void* gloo_comm_context_vtable[] asm("_ZTVN3phi11distributed15GlooCommContextE")
    __attribute__((weak, visibility("default")));

namespace {

constexpr int kSum = 0;
// gloo pairs only messages and collectives with equal tags, so ranks that are in different calls
// time out. Otherwise they would take each other's values, or abort if the sizes differ.
// Messages of one slot arrive in order. The collectives' slots have a small number in the top byte.
constexpr uint64_t kMessageSlot = uint64_t{0xd7} << 56;

// A contiguous host tensor on its way to or from a peer.
class Message {
 public:
  Message(gloo::Context& context, py::handle tensor, int peer, uint32_t tag, bool is_outgoing)
      : data_(Local(tensor)), is_outgoing_(is_outgoing), timeout_(context.getTimeout()) {
    const size_t bytes = data_.numel() * phi::SizeOf(data_.dtype());
    void* start = static_cast<char*>(data_.Holder()->ptr()) + data_.meta().offset;
    py::gil_scoped_release unlocked;
    buffer_.reset(static_cast<Buffer*>(context.createUnboundBuffer(start, bytes).release()));
    if (is_outgoing_) {
      buffer_->send(peer, kMessageSlot | tag, 0, bytes);
    } else {
      buffer_->recv(peer, kMessageSlot | tag, 0, bytes);
    }
  }

  void Wait() {
    if (is_outgoing_) {
      buffer_->waitSend(nullptr, timeout_);
    } else {
      buffer_->waitRecv(nullptr, timeout_);
    }
  }

 private:
  using Buffer = gloo::transport::tcp::UnboundBuffer;

  DenseTensor data_;  // keeps the memory alive
  bool is_outgoing_;
  std::chrono::milliseconds timeout_;
  std::unique_ptr<Buffer> buffer_;
};

// Threads that start meanwhile do not push another off its core when they wake. gloo's would, and
// would then spin for a time slice on the lock that the other holds: 2 ms for a message of 0.1.
class PoliteThreads {
 public:
  PoliteThreads() : is_changed_(sched_getscheduler(0) == SCHED_OTHER && Set(SCHED_BATCH)) {}
  ~PoliteThreads() {
    if (is_changed_) Set(SCHED_OTHER);
  }

 private:
  static bool Set(int policy) {
    const sched_param none{};
    return sched_setscheduler(0, policy, &none) == 0;
  }

  const bool is_changed_;
};

// A connection of comm/store.py, for a group's set-up. On Paddle's own, each request waits 40 ms.
class PythonStore final : public phi::distributed::Store {
 public:
  explicit PythonStore(py::handle connection) : connection_(connection) {}

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    const py::gil_scoped_acquire locked;
    connection_.attr("set")(key, py::bytes(std::string(value.begin(), value.end())));
  }

  std::vector<uint8_t> get(const std::string& key) override {
    const py::gil_scoped_acquire locked;
    const auto value = connection_.attr("get")(key).cast<std::string>();
    return {value.begin(), value.end()};
  }

  void wait(const std::string& key) override { get(key); }

 private:
  py::handle connection_;
};

class GlooGroup {
 public:
  GlooGroup(py::handle connection, int index, int size, const std::string& key) {
    using phi::distributed::CommContextManager;
    py::gil_scoped_release unlocked;
    const PoliteThreads polite;
    CommContextManager::CreateGlooCommContext(std::make_shared<PythonStore>(connection), key, index,
                                              size);
    gloo_ =
        static_cast<phi::distributed::GlooCommContext*>(CommContextManager::GetInstance().Get(key));
    // Kept for ever: at exit, Paddle would destroy it under a wait that was interrupted.
    new std::shared_ptr<gloo::Context>(gloo_->context);
  }

  void SetTimeout(double seconds) {
    gloo_->context->setTimeout(std::chrono::milliseconds(static_cast<int64_t>(seconds * 1000) + 1));
  }

  void StartSend(py::handle tensor, int peer, uint32_t tag) {
    under_way_.emplace_back(*gloo_->context, tensor, peer, tag, true);
  }

  void StartReceive(py::handle tensor, int peer, uint32_t tag) {
    under_way_.emplace_back(*gloo_->context, tensor, peer, tag, false);
  }

  void FinishOldest(size_t count) {
    count = std::min(count, under_way_.size());
    std::vector<Message*> oldest;
    for (size_t at = 0; at < count; ++at) oldest.push_back(&under_way_[at]);
    Wait([oldest] {
      for (Message* message : oldest) message->Wait();
    });
    for (; count; --count) under_way_.pop_front();
  }

  void Sum(py::handle result, py::handle addend, uint32_t tag) {
    Wait([gloo = gloo_, tag, total = Borrowed(result), own = Borrowed(addend)] {
      gloo->AllReduce(total, *own, kSum, tag);
    });
  }

  void AllGather(py::handle result, py::handle piece) {
    Wait([gloo = gloo_, all = Borrowed(result), own = Borrowed(piece)]() mutable {
      gloo->AllGather(&*all, *own, 0);
    });
  }

 private:
  // The memory may be NumPy's, which only a thread with the GIL may give back. So this thread
  // keeps it until its wait has ended, and for ever if that is interrupted.
  DenseTensor* Borrowed(py::handle tensor) { return &borrowed_.emplace_back(Local(tensor)); }

  template <typename Call>
  void Wait(Call call) {
    if (waiter_.is_busy) {
      Raise("CommunicationError",
            "an earlier exchange among these ranks was interrupted, so they are out of step. "
            "checkpoint.save still works for tensors without a Partial; then restart the job.");
    }
    waiter_.Run(std::move(call));
    borrowed_.clear();
  }

  phi::distributed::GlooCommContext* gloo_;  // owned by the manager, for the life of the process
  // Never freed: gloo's thread spins or aborts on a message that was dropped before it finished.
  std::deque<Message>& under_way_ = *new std::deque<Message>;
  std::deque<DenseTensor>& borrowed_ = *new std::deque<DenseTensor>;
  Waiter& waiter_ = *new Waiter;
};

// Paddle's own destructor, run on zeros with a pointer where we expect `context`, must release it.
bool ContextIsInPlace() {
  if (!gloo_comm_context_vtable) return false;
  alignas(std::max_align_t) char room[4096] = {};
  const auto owner = std::make_shared<int>();
  auto* object = reinterpret_cast<phi::distributed::GlooCommContext*>(room);
  new (&object->context) std::shared_ptr<gloo::Context>(owner, nullptr);
  // The first method comes after the offset and the type.
  reinterpret_cast<void (*)(void*)>(gloo_comm_context_vtable[2])(room);
  return owner.use_count() == 1;
}

}  // namespace

void BindGloo(py::module_& module) {
  CheckAtLoad(module, "a GlooCommContext starts with gloo's context", &ContextIsInPlace);
  py::class_<GlooGroup>(module, "GlooGroup", py::module_local())
      .def(py::init<py::handle, int, int, const std::string&>())
      .def("set_timeout", &GlooGroup::SetTimeout)
      .def("start_send", &GlooGroup::StartSend)
      .def("start_receive", &GlooGroup::StartReceive)
      .def("finish_oldest", &GlooGroup::FinishOldest)
      .def("sum", &GlooGroup::Sum)
      .def("all_gather", &GlooGroup::AllGather);
}

}  // namespace dtx

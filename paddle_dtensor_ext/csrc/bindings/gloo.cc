// Paddle's gloo communicators, reached below its ProcessGroupGloo.
//
// That class meets under the same store keys for every group, so two groups that form at once
// pair the wrong ranks. The communicator inside it has keys of its own, and is all that is needed.
#include <chrono>

#include "bindings/common.h"

// The manager's singleton must resolve to Paddle's copy, which hidden visibility would prevent.
#pragma GCC visibility push(default)
#define PADDLE_WITH_GLOO
#include "paddle/phi/core/distributed/comm_context_manager.h"
#undef PADDLE_WITH_GLOO
#include "paddle/phi/core/distributed/store/store_utils.h"

// The wheel exports these classes but lacks gloo's headers, without which Paddle's cannot be used.
namespace gloo {
class Context {
 public:
  void setTimeout(std::chrono::milliseconds);
};
}  // namespace gloo

namespace phi::distributed {
class GlooCommContext final : public CommContext {
 public:
  void AllGather(DenseTensor*, const DenseTensor&, uint32_t);
  void AllReduce(DenseTensor*, const DenseTensor&, int, uint32_t);
  void Recv(DenseTensor*, int, uint32_t);
  void Send(const DenseTensor&, int, uint32_t);

  std::shared_ptr<gloo::Context> context;
};
}  // namespace phi::distributed
#pragma GCC visibility pop

namespace dtx {
namespace {

// Calls on one group follow each other in one order on all its ranks, so one tag serves them all.
constexpr uint32_t kTag = 0;
constexpr int kSum = 0;

class GlooGroup {
 public:
  GlooGroup(int index, int size, const std::string& key) {
    using phi::distributed::CommContextManager;
    py::gil_scoped_release unlocked;
    CommContextManager::CreateGlooCommContext(phi::distributed::CreateOrGetGlobalTCPStore(), key,
                                              index, size);
    gloo_ =
        static_cast<phi::distributed::GlooCommContext*>(CommContextManager::GetInstance().Get(key));
  }

  void SetTimeout(double seconds) {
    gloo_->context->setTimeout(std::chrono::milliseconds(static_cast<int64_t>(seconds * 1000) + 1));
  }

  void Send(py::handle tensor, int peer) {
    const DenseTensor& data = Local(tensor);
    py::gil_scoped_release unlocked;
    gloo_->Send(data, peer, kTag);
  }

  void Receive(py::handle tensor, int peer) {
    DenseTensor& data = Local(tensor);
    py::gil_scoped_release unlocked;
    gloo_->Recv(&data, peer, kTag);
  }

  void SumInPlace(py::handle tensor) {
    DenseTensor& data = Local(tensor);
    py::gil_scoped_release unlocked;
    gloo_->AllReduce(&data, data, kSum, kTag);
  }

  void AllGather(py::handle result, py::handle piece) {
    DenseTensor &all = Local(result), &own = Local(piece);
    py::gil_scoped_release unlocked;
    gloo_->AllGather(&all, own, kTag);
  }

 private:
  phi::distributed::GlooCommContext* gloo_;  // owned by the manager, for the life of the process
};

}  // namespace

void BindGloo(py::module_& module) {
  py::class_<GlooGroup>(module, "GlooGroup", py::module_local())
      .def(py::init<int, int, const std::string&>())
      .def("set_timeout", &GlooGroup::SetTimeout)
      .def("send", &GlooGroup::Send)
      .def("receive", &GlooGroup::Receive)
      .def("sum_in_place", &GlooGroup::SumInPlace)
      .def("all_gather", &GlooGroup::AllGather);
}

}  // namespace dtx

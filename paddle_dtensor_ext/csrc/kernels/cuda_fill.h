#pragma once

#include "dropout.h"
#include "request.h"

namespace dtx::kernels {

// Makes a device the current one for as long as it lives.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();

 private:
  int device_, previous_;
};

// Whether the driver can run these kernels on the device: it may be older than the toolkit, or the
// GPU of an architecture that was not compiled for.
bool cuda_fill_runs_on(int device);

// Like cpu_fill, and the same bits, queued on a cudaStream_t of the current device. A failed launch
// throws std::runtime_error.
void cuda_fill(const Request& request, const Runs& runs, uint64_t key, void* out, void* stream);

// The same for cpu_dropout.
void cuda_dropout(const DropoutRequest& request, const Runs& runs, uint64_t key, const void* in,
                  void* out, void* stream);

}  // namespace dtx::kernels

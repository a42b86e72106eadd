#pragma once

#include "request.h"

namespace dtx::kernels {

// Whether the driver can run these kernels on the device: it may be older than the toolkit, or the
// GPU of an architecture that was not compiled for.
bool cuda_fill_runs_on(int device);

// Like cpu_fill, and the same bits, queued on a cudaStream_t of `device`. Where `key_on_device` is
// not null, the kernel reads the key from there. A failed launch throws std::runtime_error.
void cuda_fill(const Request& request, const Runs& runs, uint64_t key,
               const uint64_t* key_on_device, void* out, int device, void* stream);

}  // namespace dtx::kernels

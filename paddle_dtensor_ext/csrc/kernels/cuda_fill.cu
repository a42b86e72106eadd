// Compiled with --fmad=false, so that only the explicit multiply-adds are fused.
#include "cuda_fill.h"

#include <cuda_runtime.h>

#include <string>

#include "slots.h"

namespace dtx::kernels {
namespace {

constexpr int kThreadsPerBlock = 256;
constexpr uint64_t kMaxBlocks = 1 << 16;  // Fills any GPU; beyond that, threads loop.

template <class Element, class Formula>
__global__ void __launch_bounds__(kThreadsPerBlock)
    fill_kernel(const Formula formula, const Runs runs, uint64_t key, uint64_t per_run,
                Element* out) {
  const uint64_t slots = per_run * runs.count, threads = uint64_t{gridDim.x} * kThreadsPerBlock;
  for (uint64_t slot = uint64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x; slot < slots;
       slot += threads) {
    fill_slot(formula, runs, key, per_run, slot, out);
  }
}

template <class Element>
__global__ void __launch_bounds__(kThreadsPerBlock)
    dropout_kernel(const Dropout<Element> dropout, const Runs runs, uint64_t key, uint64_t per_run,
                   const Element* in, Element* out) {
  const uint64_t slots = per_run * runs.count, threads = uint64_t{gridDim.x} * kThreadsPerBlock;
  for (uint64_t slot = uint64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x; slot < slots;
       slot += threads) {
    dropout_slot(dropout, runs, key, per_run, slot, in, out);
  }
}

unsigned blocks_for(uint64_t slots) {
  return unsigned(smaller((slots + kThreadsPerBlock - 1) / kThreadsPerBlock, kMaxBlocks));
}

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("a CUDA kernel failed: ") + cudaGetErrorString(status));
  }
}

struct Launch {
  const Runs& runs;
  uint64_t key;
  const void* in;
  void* out;
  cudaStream_t stream;

  template <class Real, class Element>
  void operator()(RunningSum<Real>, Element) const {
    require(false, "a running sum is a fill for the CPU only");
  }

  template <class Formula, class Element>
  void operator()(Formula formula, Element) const {
    if (!runs.elements()) return;
    const uint64_t per_run = slots_per_run<kSlotSize<Formula>>(runs);
    fill_kernel<<<blocks_for(per_run * runs.count), kThreadsPerBlock, 0, stream>>>(
        formula, runs, key, per_run, static_cast<Element*>(out));
    check(cudaGetLastError());
  }

  template <class Element>
  void operator()(Dropout<Element> dropout) const {
    if (!runs.elements()) return;
    const uint64_t per_run = slots_per_run<kDropoutSlotSize<Element>>(runs);
    dropout_kernel<<<blocks_for(per_run * runs.count), kThreadsPerBlock, 0, stream>>>(
        dropout, runs, key, per_run, static_cast<const Element*>(in), static_cast<Element*>(out));
    check(cudaGetLastError());
  }
};

}  // namespace

DeviceGuard::DeviceGuard(int device) : device_(device) {
  check(cudaGetDevice(&previous_));
  check(cudaSetDevice(device));
}

DeviceGuard::~DeviceGuard() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

bool cuda_fill_runs_on(int device) {
  try {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, fill_kernel<float, Uniform<float>>));
    return true;
  } catch (const std::runtime_error&) {
    cudaGetLastError();  // Clears it, so that no later launch reports it.
    return false;
  }
}

void cuda_fill(const Request& request, const Runs& runs, uint64_t key, void* out, void* stream) {
  visit(request, Launch{runs, key, nullptr, out, static_cast<cudaStream_t>(stream)});
}

void cuda_dropout(const DropoutRequest& request, const Runs& runs, uint64_t key, const void* in,
                  void* out, void* stream) {
  visit(request, Launch{runs, key, in, out, static_cast<cudaStream_t>(stream)});
}

}  // namespace dtx::kernels

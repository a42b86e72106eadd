// Compares the CUDA kernels' bits with the CPU's, and times them beside cuRAND and a plain fill.
// It needs nvcc alone: `tools/check_cuda.sh` builds it, and runs it where there is a GPU.
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef WITH_CURAND
#include <curand.h>
#endif

#include "cases.h"
#include "cpu_fill.h"
#include "cuda_fill.h"

using namespace dtx::kernels;
using Bytes = std::vector<unsigned char>;

namespace {

constexpr uint64_t kKey = 0x0123456789abcdef;
constexpr int kNoGpu = 77;  // The exit status that test harnesses read as "skipped".
constexpr size_t kTimedBytes = size_t{1} << 30, kGuardBytes = 64;

// For CUDA's and cuRAND's statuses alike.
#define CHECK(call)                                               \
  if (const int status = int(call)) {                             \
    fprintf(stderr, "%s failed with status %d\n", #call, status); \
    exit(1);                                                      \
  }

// Also checks that the bytes on both sides of the box are left alone.
bool same_bits(const Request& request, const Runs& runs, size_t misalignment, char* buffer,
               cudaStream_t stream) {
  const size_t before = kGuardBytes + misalignment * request.element_size;
  Bytes expected(before + runs.elements() * request.element_size + kGuardBytes, 0xa5);
  Bytes found(expected.size());
  cpu_fill(request, runs, kKey, expected.data() + before, 8);
  CHECK(cudaMemsetAsync(buffer, 0xa5, found.size(), stream));
  cuda_fill(request, runs, kKey, buffer + before, stream);
  CHECK(cudaMemcpyAsync(found.data(), buffer, found.size(), cudaMemcpyDeviceToHost, stream));
  CHECK(cudaStreamSynchronize(stream));
  return found == expected;
}

int count_mismatches(char* buffer, cudaStream_t stream) {
  std::vector<Region> regions = all_regions();
  regions.push_back({{2000, 1031}, {2, 300}, {1900, 601}});
  int checks = 0, failures = 0;
  const auto expect = [&](bool holds, const std::string& what) {
    ++checks;
    failures += !holds;
    if (!holds) printf("DIFFERENT: %s\n", what.c_str());
  };
  for (const Case& fill : all_cases()) {
    for (size_t n = 0; n < regions.size(); ++n) {
      const Runs runs = regions[n].runs();
      expect(same_bits(fill.request, runs, 0, buffer, stream) &&
                 same_bits(fill.request, runs, 1, buffer, stream),
             fill.name + " in region " + std::to_string(n));
    }
  }
  // More slots than a launch has threads.
  const Runs many = runs_of({1 << 27}, {5}, {100000000});
  expect(same_bits(all_cases()[0].request, many, 0, buffer, stream), "a large box");
  printf("%d of %d fills have the CPU's bits\n", checks - failures, checks);
  return failures;
}

template <class Work>
void report_time(const std::string& name, cudaStream_t stream, Work work) {
  cudaEvent_t start, stop;
  CHECK(cudaEventCreate(&start));
  CHECK(cudaEventCreate(&stop));
  float best = INFINITY;
  for (int repeat = 0; repeat < 6; ++repeat) {
    float milliseconds;
    CHECK(cudaEventRecord(start, stream));
    work();
    CHECK(cudaEventRecord(stop, stream));
    CHECK(cudaEventSynchronize(stop));
    CHECK(cudaEventElapsedTime(&milliseconds, start, stop));
    best = smaller(best, milliseconds);
  }
  printf("%-32s %8.3f ms %8.0f GB/s\n", name.c_str(), best, kTimedBytes / best / 1e6);
  CHECK(cudaEventDestroy(start));
  CHECK(cudaEventDestroy(stop));
}

void report_times(char* buffer, cudaStream_t stream) {
  printf("\nFilling 1 GiB, best of 6:\n");
  report_time("cudaMemset", stream,
              [&] { CHECK(cudaMemsetAsync(buffer, 1, kTimedBytes, stream)); });
#ifdef WITH_CURAND
  curandGenerator_t generator;
  CHECK(curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_PHILOX4_32_10));
  CHECK(curandSetStream(generator, stream));
  float* floats = reinterpret_cast<float*>(buffer);
  report_time("cuRAND uniform float32", stream,
              [&] { CHECK(curandGenerateUniform(generator, floats, kTimedBytes / 4)); });
  report_time("cuRAND normal float32", stream,
              [&] { CHECK(curandGenerateNormal(generator, floats, kTimedBytes / 4, 0, 1)); });
  CHECK(curandDestroyGenerator(generator));
#else
  printf("(built without cuRAND)\n");
#endif
  for (const Case& fill : all_cases()) {
    if (fill.request.element_size != 4 && fill.request.type != Type::kBfloat16) continue;
    const int64_t rows = kTimedBytes / fill.request.element_size / 4096;
    for (const int64_t columns : {4096, 8192}) {
      const Runs runs = runs_of({rows, columns}, {0, 0}, {rows, 4096});
      report_time(fill.name + (columns == 4096 ? "" : ", columns"), stream,
                  [&] { cuda_fill(fill.request, runs, kKey, buffer, stream); });
    }
  }
}

}  // namespace

int main() {
  if (!cuda_fill_runs_on(0)) {
    printf("There is no GPU and driver here that can run these kernels.\n");
    return kNoGpu;
  }
  cudaDeviceProp properties;
  CHECK(cudaGetDeviceProperties(&properties, 0));
  printf("%s\n", properties.name);
  char* buffer;
  cudaStream_t stream;
  CHECK(cudaMalloc(&buffer, kTimedBytes));
  CHECK(cudaStreamCreate(&stream));
  const int failures = count_mismatches(buffer, stream);
  report_times(buffer, stream);
  return failures != 0;
}

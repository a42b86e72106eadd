// Compares the CUDA kernels' bits with the CPU's, and times them against the memory's bandwidth.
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

// The input and the output are misaligned apart, since each has its own wide access.
bool same_bits(const DropoutCase& drop, const Runs& runs, size_t in_shift, size_t out_shift,
               char* source, char* buffer, cudaStream_t stream) {
  const Bytes in = noise(runs.elements() * drop.element_size);
  const size_t before = kGuardBytes + out_shift * drop.element_size;
  Bytes expected(before + in.size() + kGuardBytes, 0xa5), found(expected.size());
  cpu_dropout(drop.request, runs, kKey, in.data(), expected.data() + before, 8);
  source += in_shift * drop.element_size;
  CHECK(cudaMemcpyAsync(source, in.data(), in.size(), cudaMemcpyHostToDevice, stream));
  CHECK(cudaMemsetAsync(buffer, 0xa5, found.size(), stream));
  cuda_dropout(drop.request, runs, kKey, source, buffer + before, stream);
  CHECK(cudaMemcpyAsync(found.data(), buffer, found.size(), cudaMemcpyDeviceToHost, stream));
  CHECK(cudaStreamSynchronize(stream));
  return found == expected;
}

int count_mismatches(char* source, char* buffer, cudaStream_t stream) {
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
  const int failed_fills = failures;
  checks = failures = 0;
  for (const DropoutCase& drop : all_dropouts()) {
    for (size_t n = 0; n < regions.size(); ++n) {
      bool same = true;
      for (int shifts = 0; shifts < 4; ++shifts) {
        same &= same_bits(drop, regions[n].runs(), shifts / 2, shifts % 2, source, buffer, stream);
      }
      expect(same, drop.name + " of " + std::to_string(drop.request.p) + " in region " +
                       std::to_string(n));
    }
  }
  const Runs more = runs_of({1 << 28}, {8}, {150000000});
  expect(same_bits(all_dropouts()[0], more, 0, 0, source, buffer, stream), "a large dropout");
  printf("%d of %d dropouts have the CPU's bits\n", checks - failures, checks);
  return failed_fills + failures;
}

// In GB/s, from the card's own figures. The memory transfers twice in each clock cycle.
double peak_bandwidth() {
  int kilohertz, bits;
  CHECK(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, 0));
  CHECK(cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, 0));
  return 2e-6 * kilohertz * bits / 8;
}

// `passes` is 1 for work that writes kTimedBytes, and 2 for work that also reads as many.
template <class Work>
void report_time(const std::string& name, int passes, cudaStream_t stream, Work work) {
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
  const double rate = passes * kTimedBytes / best / 1e6;
  printf("%-34s %8.3f ms %8.0f GB/s %5.0f%% of peak\n", name.c_str(), best, rate,
         100 * rate / peak_bandwidth());
  CHECK(cudaEventDestroy(start));
  CHECK(cudaEventDestroy(stop));
}

void report_times(char* buffer, cudaStream_t stream) {
  printf("\nFilling 1 GiB, best of 6:\n");
  report_time("cudaMemset", 1, stream,
              [&] { CHECK(cudaMemsetAsync(buffer, 1, kTimedBytes, stream)); });
#ifdef WITH_CURAND
  curandGenerator_t generator;
  CHECK(curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_PHILOX4_32_10));
  CHECK(curandSetStream(generator, stream));
  float* floats = reinterpret_cast<float*>(buffer);
  report_time("cuRAND uniform float32", 1, stream,
              [&] { CHECK(curandGenerateUniform(generator, floats, kTimedBytes / 4)); });
  report_time("cuRAND normal float32", 1, stream,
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
      report_time(fill.name + (columns == 4096 ? "" : ", columns"), 1, stream,
                  [&] { cuda_fill(fill.request, runs, kKey, buffer, stream); });
    }
  }
}

void report_dropout_times(char* source, char* buffer, cudaStream_t stream) {
  printf("\nReading 1 GiB and writing 1 GiB, best of 6:\n");
  report_time("cudaMemcpy", 2, stream, [&] {
    CHECK(cudaMemcpyAsync(buffer, source, kTimedBytes, cudaMemcpyDeviceToDevice, stream));
  });
  for (const DropoutCase& drop : all_dropouts()) {
    if (drop.request.p != 0.1) continue;
    const int64_t rows = kTimedBytes / drop.element_size / 4096;
    const Request normal{Kind::kNormal, drop.request.type, drop.element_size, {real(0), real(1)}};
    cuda_fill(normal, runs_of({rows, 4096}, {0, 0}, {rows, 4096}), kKey, source, stream);
    for (const int64_t columns : {4096, 8192}) {
      const Runs runs = runs_of({rows, columns}, {0, 0}, {rows, 4096});
      report_time(drop.name + (columns == 4096 ? "" : ", columns"), 2, stream,
                  [&] { cuda_dropout(drop.request, runs, kKey, source, buffer, stream); });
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
  printf("%s, with a peak memory bandwidth of %.0f GB/s\n", properties.name, peak_bandwidth());
  char *source, *buffer;
  cudaStream_t stream;
  CHECK(cudaMalloc(&source, kTimedBytes));
  CHECK(cudaMalloc(&buffer, kTimedBytes));
  CHECK(cudaStreamCreate(&stream));
  const int failures = count_mismatches(source, buffer, stream);
  report_times(buffer, stream);
  report_dropout_times(source, buffer, stream);
  return failures != 0;
}

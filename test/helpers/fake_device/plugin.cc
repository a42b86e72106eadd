// A Paddle custom device that is as unforgiving as a GPU, on host memory.
//
// The host cannot follow its pointers: they have a bit set that makes any access a segfault. Its
// stream runs nothing until somebody waits, so a missing wait, or a host buffer that is reused too
// early, gives wrong values every time. It has no kernels; Paddle runs those on the CPU.
// Its graphs record copies by address, and replay them.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <utility>
#include <vector>

#include "paddle/phi/backends/device_ext.h"

namespace {

constexpr uintptr_t kDeviceBit = uintptr_t{1} << 55;

struct Copy {
  void* to;
  const void* from;
  size_t size;
};

std::recursive_mutex mutex;
std::deque<Copy> pending;
uint64_t enqueued = 0;
bool stalled = false;

using Graph = std::vector<Copy>;
Graph* capture = nullptr;

void* Reach(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (!(address & kDeviceBit)) std::abort();  // host memory was taken for the device's
  return reinterpret_cast<void*>(address ^ kDeviceBit);
}

void RunUntil(uint64_t position) {
  std::lock_guard lock(mutex);
  for (; enqueued - pending.size() < position; pending.pop_front()) {
    std::memmove(pending.front().to, pending.front().from, pending.front().size);
  }
}

C_Status Enqueue(void* to, const void* from, size_t size) {
  std::lock_guard lock(mutex);
  if (capture) return capture->push_back({to, from, size}), C_SUCCESS;
  pending.push_back({to, from, size});
  ++enqueued;
  return C_SUCCESS;
}

}  // namespace

extern "C" {

// fake_device/__init__.py mirrors this.
struct {
  int64_t waits, uploaded, downloaded, largest_transfer, most_uploads_in_flight;
} counters;

void drain() { RunUntil(enqueued); }

void* reach(const void* pointer) {
  drain();
  return Reach(pointer);
}

// The part of the CUDA driver that the package uses. Events never pass a stalled stream.
size_t free_bytes = size_t{8} << 30;
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = free_bytes, 0; }
void stall() { stalled = true; }
int cuStreamIsCapturing(void*, int* capturing) { return *capturing = capture != nullptr, 0; }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }
int cuEventCreate(void** event, unsigned) { return *event = new bool, 0; }
int cuEventRecord(void* event, void*) { return *static_cast<bool*>(event) = stalled, 0; }
int cuEventQuery(void* event) { return *static_cast<bool*>(event) ? 600 : 0; }
int cuEventDestroy_v2(void* event) { return delete static_cast<bool*>(event), 0; }
}

namespace {

int64_t uploads_in_flight = 0;

C_Status Wait(uint64_t position) {
  if (capture) return C_FAILED;
  ++counters.waits;
  uploads_in_flight = 0;
  RunUntil(position);
  return C_SUCCESS;
}

C_Status Upload(C_Device, C_Stream, void* to, const void* from, size_t size) {
  counters.uploaded += size;
  counters.largest_transfer = std::max<int64_t>(counters.largest_transfer, size);
  counters.most_uploads_in_flight = std::max(counters.most_uploads_in_flight, ++uploads_in_flight);
  return Enqueue(Reach(to), from, size);
}

C_Status Download(C_Device, C_Stream, void* to, const void* from, size_t size) {
  counters.downloaded += size;
  counters.largest_transfer = std::max<int64_t>(counters.largest_transfer, size);
  return Enqueue(to, Reach(from), size);
}

C_Status CopyWithin(C_Device, C_Stream, void* to, const void* from, size_t size) {
  return Enqueue(Reach(to), Reach(from), size);
}

template <auto copy>
C_Status Blocking(C_Device device, void* to, const void* from, size_t size) {
  copy(device, nullptr, to, from, size);
  return Wait(enqueued);
}

uint64_t& PositionOf(C_Event event) { return *reinterpret_cast<uint64_t*>(event); }

#ifdef WITH_GRAPHS
void AddGraphs(C_DeviceInterface& device) {
  const auto accept = [](auto...) { return C_SUCCESS; };
  device.cuda_stream_begin_capture = [](auto...) { return capture = new Graph, C_SUCCESS; };
  device.cuda_stream_end_captrue = [](C_Device, C_Stream, C_CudaGraph* graph) {
    return *graph = reinterpret_cast<C_CudaGraph>(std::exchange(capture, nullptr)), C_SUCCESS;
  };
  device.cuda_stream_capture_info = [](C_Device, C_Stream, C_StreamCaptureStatus* status, auto...) {
    return *status = capture ? C_StreamCaptureStatusActive : C_StreamCaptureStatusNone, C_SUCCESS;
  };
  device.cuda_graph_get_nodes = [](C_CudaGraph graph, C_CudaGraphNode*, size_t* count) {
    return *count = reinterpret_cast<Graph*>(graph)->size(), C_SUCCESS;
  };
  device.cuda_graph_instantiate = [](C_GraphExec* runnable, C_CudaGraph* graph, auto...) {
    return *runnable = reinterpret_cast<C_GraphExec>(*graph), C_SUCCESS;
  };
  device.cuda_graph_launch = [](C_Device, C_GraphExec runnable, C_Stream) {
    for (const Copy& copy : *reinterpret_cast<Graph*>(runnable))
      Enqueue(copy.to, copy.from, copy.size);
    return C_SUCCESS;
  };
  device.cuda_graph_destroy = [](C_CudaGraph graph) {
    return delete reinterpret_cast<Graph*>(graph), C_SUCCESS;
  };
  device.get_parameter_setter_for_exec_graph = [](C_CudaGraph, C_GraphHookManager* hooks) {
    return *hooks = {}, C_SUCCESS;
  };
  // Paddle opens its libraries before a capture.
  const auto open = [](C_Device, auto* handle, auto...) {
    return *handle = reinterpret_cast<std::decay_t<decltype(*handle)>>(&pending), C_SUCCESS;
  };
  device.init_blas_handle = open;
  device.init_blaslt_handle = open;
  device.cuda_graph_exec_destroy = accept;
  device.cuda_thread_exchange_stream_capthure_mode = accept;
}
#else
void AddGraphs(C_DeviceInterface&) {}
#endif

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("fake");
  params->sub_device_type = const_cast<char*>("1");
  C_DeviceInterface& device = *params->interface;
  std::memset(&device, 0, sizeof device);
  device.size = sizeof device;
  AddGraphs(device);

  const auto accept = [](auto...) { return C_SUCCESS; };
  device.init_device = device.set_device = device.deinit_device = accept;
  device.get_device = [](C_Device current) { return current->id = 0, C_SUCCESS; };
  device.get_device_count = [](size_t* count) { return *count = 1, C_SUCCESS; };
  device.get_device_list = [](size_t* list) { return *list = 0, C_SUCCESS; };
  device.device_min_chunk_size = [](C_Device, size_t* size) { return *size = 256, C_SUCCESS; };
  device.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return *total = *free = size_t{8} << 30, C_SUCCESS;
  };

  device.device_memory_allocate = [](C_Device, void** pointer, size_t size) {
    void* memory = std::aligned_alloc(256, (size + 255) / 256 * 256);
    *pointer = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(memory) | kDeviceBit);
    return memory ? C_SUCCESS : C_FAILED;
  };
  device.device_memory_deallocate = [](C_Device, void* pointer, size_t) {
    return std::free(reach(pointer)), C_SUCCESS;
  };
  device.device_memory_set = [](C_Device, void* pointer, unsigned char value, size_t size) {
    return std::memset(reach(pointer), value, size), C_SUCCESS;
  };
  device.async_memory_copy_h2d = Upload;
  device.async_memory_copy_d2h = Download;
  device.async_memory_copy_d2d = CopyWithin;
  device.memory_copy_h2d = Blocking<Upload>;
  device.memory_copy_d2h = Blocking<Download>;
  device.memory_copy_d2d = Blocking<CopyWithin>;

  device.create_stream = [](C_Device, C_Stream* stream) {
    return *stream = reinterpret_cast<C_Stream>(&pending), C_SUCCESS;
  };
  device.destroy_stream = accept;
  device.stream_wait_event = accept;
  device.create_event = [](C_Device, C_Event* event) {
    return *event = reinterpret_cast<C_Event>(new uint64_t{0}), C_SUCCESS;
  };
  device.destroy_event = [](C_Device, C_Event event) {
    return delete &PositionOf(event), C_SUCCESS;
  };
  device.record_event = [](C_Device, C_Stream, C_Event event) {
    return PositionOf(event) = enqueued, C_SUCCESS;
  };
  device.query_event = [](C_Device, C_Event event) { return Wait(PositionOf(event)); };
  device.synchronize_event = device.query_event;
  device.synchronize_stream = [](C_Device, C_Stream) { return Wait(enqueued); };
  device.synchronize_device = [](C_Device) { return Wait(enqueued); };
}

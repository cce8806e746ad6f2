// Streams, events and graphs, with the rules of "Creating a Graph Using Stream Capture" in CUDA's programming
// guide. capture_rules_test.cpp holds a real GPU and this file to the same rules.

#include <algorithm>
#include <map>
#include <memory>
#include <thread>
#include <utility>

#include "double.h"

namespace {

using namespace cuda_double;

// A vector clock: how much of each stream's captured work a point depends on.
using Progress = std::map<cudaStream_t, std::size_t>;

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  cudaStream_t origin;
  std::map<cudaStream_t, Progress> streams;  // the origin and those that forked from it
  std::vector<Work> nodes;
  bool invalidated = false;
};

// One at a time, which is all that a rank needs.
std::optional<Capture> capture;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Capture* capture_of(cudaStream_t stream) {
  return capture && capture->streams.contains(stream) ? &*capture : nullptr;
}

[[noreturn]] void invalidate(cudaError_t error) {
  if (capture) capture->invalidated = true;
  throw cudaError_t{error};
}

Capture* valid_capture_of(cudaStream_t stream) {
  Capture* found = capture_of(stream);
  if (found != nullptr && found->invalidated) throw cudaError_t{cudaErrorStreamCaptureInvalidated};
  return found;
}

void run(const Work& work) {
  if (!std::ranges::all_of(work.device_memory, is_allocated)) throw cudaError_t{cudaErrorIllegalAddress};
  log(work.description);
  if (work.effect) work.effect();
}

void refuse_to_observe(cudaStream_t stream) {
  if (capture_of(stream) != nullptr) invalidate(cudaErrorStreamCaptureUnsupported);
  refuse_if_capturing();
}

}  // namespace

struct CUstream_st {};

struct CUevent_st {
  bool recorded = false;
  unsigned long long capture_id = 0;  // 0 outside a capture
  Progress progress;
  std::size_t collectives = 0;

  void refuse_to_observe() const {
    if (capture && capture->id == capture_id) invalidate(cudaErrorCapturedEvent);
    if (capture_id != 0) throw cudaError_t{cudaErrorInvalidValue};
    refuse_if_capturing();
  }
};

struct CUgraph_st {
  std::vector<Work> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

namespace cuda_double {

void enqueue(cudaStream_t stream, Work work) {
  Capture* into = valid_capture_of(stream);
  if (into == nullptr) return run(work);
  into->nodes.push_back(std::move(work));
  ++into->streams[stream][stream];
}

void launch(cudaStream_t stream, std::string_view kernel, dim3 grid, dim3 block,
            std::function<void()> effect) {
  const auto size = [](dim3 extents) { return std::size_t{extents.x} * extents.y * extents.z; };
  if (size(grid) == 0 || size(block) == 0 || size(block) > 1024 || std::max(grid.y, grid.z) > 65535)
    throw cudaError_t{cudaErrorInvalidConfiguration};
  enqueue(stream, {"kernel " + std::string(kernel) + " " + std::to_string(size(grid)) + "x" +
                       std::to_string(size(block)),
                   {},
                   std::move(effect)});
}

bool thread_is_capturing() { return capture && capture->thread == std::this_thread::get_id(); }

void invalidate_thread_capture() {
  if (capture && thread_is_capturing()) capture->invalidated = true;
}

void refuse_if_capturing() {
  if (!capture || capture->mode == cudaStreamCaptureModeRelaxed ||
      thread_mode == cudaStreamCaptureModeRelaxed)
    return;
  const bool global =
      capture->mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
  if (global || thread_is_capturing()) invalidate(cudaErrorStreamCaptureUnsupported);
}

void wait_for_device(std::string_view call) {
  log("wait " + std::string(call));
  while (collectives_finished() < collectives_started()) std::this_thread::yield();
}

}  // namespace cuda_double

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  return call(__func__, [&] { *stream = new CUstream_st; });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(__func__, [&] { delete stream; });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return call(__func__, [&] {
    refuse_to_observe(stream);
    if (collectives_finished() < collectives_started()) throw cudaError_t{cudaErrorNotReady};
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call(__func__, [&] {
    refuse_to_observe(stream);
    wait_for_device("cudaStreamSynchronize");
  });
}

cudaError_t cudaDeviceSynchronize() {
  return call(__func__, [] {
    if (capture) invalidate(cudaErrorStreamCaptureUnsupported);
    wait_for_device("cudaDeviceSynchronize");
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call(__func__, [&] {
    const Capture* own = valid_capture_of(stream);
    if (event->capture_id == 0) {
      if (own != nullptr && event->recorded) invalidate(cudaErrorStreamCaptureIsolation);
      return;
    }
    if (!capture || capture->id != event->capture_id) throw cudaError_t{cudaErrorInvalidValue};
    Progress& progress = capture->streams[stream];
    for (const auto& [other, count] : event->progress) progress[other] = std::max(progress[other], count);
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call(__func__, [&] { *event = new CUevent_st; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call(__func__, [&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call(__func__, [&] {
    *event = {.recorded = true, .collectives = collectives_started()};
    if (Capture* own = valid_capture_of(stream)) *event = {true, own->id, own->streams[stream]};
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call(__func__, [&] {
    event->refuse_to_observe();
    if (collectives_finished() < event->collectives) throw cudaError_t{cudaErrorNotReady};
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call(__func__, [&] {
    event->refuse_to_observe();
    wait_for_device("cudaEventSynchronize");
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return call(__func__, [&] {
    static unsigned long long captures = 0;
    if (stream == nullptr) throw cudaError_t{cudaErrorStreamCaptureUnsupported};
    if (capture) throw cudaError_t{cudaErrorIllegalState};
    capture = {++captures, mode, std::this_thread::get_id(), stream, {{stream, {}}}};
    log("capture begin");
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return call(__func__, [&] {
    *graph = nullptr;
    Capture* own = capture_of(stream);
    if (own == nullptr) throw cudaError_t{cudaErrorIllegalState};
    if (own->origin != stream) invalidate(cudaErrorStreamCaptureUnmatched);
    Capture ended = std::move(*own);
    capture.reset();
    log("capture end");
    if (ended.mode != cudaStreamCaptureModeRelaxed && ended.thread != std::this_thread::get_id())
      throw cudaError_t{cudaErrorStreamCaptureWrongThread};
    if (ended.invalidated) throw cudaError_t{cudaErrorStreamCaptureInvalidated};
    for (auto& [other, progress] : ended.streams) {
      if (ended.streams[stream][other] < progress[other]) throw cudaError_t{cudaErrorStreamCaptureUnjoined};
    }
    *graph = new CUgraph_st{std::move(ended.nodes)};
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, std::size_t* /*count*/) {
  return call(__func__, [&] {
    const Capture* own = capture_of(stream);
    *status = own == nullptr     ? cudaStreamCaptureStatusNone
              : own->invalidated ? cudaStreamCaptureStatusInvalidated
                                 : cudaStreamCaptureStatusActive;
    if (own != nullptr && id != nullptr) *id = own->id;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, std::size_t* count) {
  return call(__func__, [&] { *count = graph->nodes.size(); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return call(__func__, [&] { *executable = new CUgraphExec_st{*graph}; });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call(__func__, [&] {
    log("replay");
    for (const Work& work : executable->nodes) enqueue(stream, work);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call(__func__, [&] { delete graph; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return call(__func__, [&] { delete executable; });
}

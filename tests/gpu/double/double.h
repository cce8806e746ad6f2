#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// A stand-in for the CUDA runtime, the driver, cuBLAS and NCCL, to preload under PyTorch's CUDA wheel. All
// host code runs as on a GPU. Kernels do nothing, every read of device memory gives zeros, and cuDNN is
// unused.
//
//   DOUBLE_LOG=folder     write what each rank's GPU does to <rank>.log there
//   DOUBLE_MEMORY_MIB=n   the size of each GPU
//   DOUBLE_FAIL=call      fail that call, such as cudaMalloc, or "cudaLaunchKernel in capture"
//   DOUBLE_FAIL_NTH=n     the nth time it is made (default: the first)
//   DOUBLE_FAIL_RANK=r    on that rank (default: on all)
//   DOUBLE_REMOTE_ERROR=f once that file exists, NCCL tells DOUBLE_FAIL_RANK that it has lost a peer
namespace cuda_double {

// The calls: calls.cpp

// Runs an entry point's `body` under the double's lock. `body` refuses by throwing a cudaError_t. When this
// is the call that DOUBLE_FAIL names, it fails with `planned` instead, and invalidates the thread's capture.
cudaError_t call(std::string_view name, const std::function<void()>& body,
                 cudaError_t planned = cudaErrorUnknown);
cudaError_t& last_error();
void log(std::string_view line);
std::optional<long> setting(const char* variable);

// Streams, events and capture: streams.cpp

struct Work {
  std::string description;
  std::vector<const void*> device_memory;  // must be allocated whenever the work runs
  std::function<void()> effect;
};

// Runs `work` at once, or adds it to the stream's capture.
void enqueue(cudaStream_t stream, Work work);
void launch(cudaStream_t stream, std::string_view kernel, dim3 grid, dim3 block,
            std::function<void()> effect = {});
// For the calls that CUDA terms "potentially unsafe" during a capture.
void refuse_if_capturing();
bool thread_is_capturing();
void invalidate_thread_capture();
// Blocks until the collectives so far have finished, and logs that `call` made the host wait.
void wait_for_device(std::string_view call);

// Memory: memory.cpp

bool is_allocated(const void* device_address);
std::size_t total_memory();

// Collectives, the only work that takes time: nccl.cpp

std::size_t collectives_started();
// After an abort, all have.
std::size_t collectives_finished();

// The optimizer's verdicts: step_status.cpp

// Empty for all kernels but the one that reaches them.
std::function<void()> effect_of(std::string_view kernel, void** arguments);
void note_download(void* to, const void* from);
// Fills in those that follow no more than so many collectives.
void reach_statuses(std::size_t finished);

// LibTorch's switches: devices.cpp

// Logs those that choose kernels, if they have changed.
void log_switches();

}  // namespace cuda_double

// Aborts. stubs.py gives every entry point that the double lacks a body that calls this.
extern "C" [[noreturn]] void cuda_double_lacks(const char* name);

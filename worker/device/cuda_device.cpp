#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda_runtime_api.h>
#include <fmt/ranges.h>
#include <torch/headeronly/version.h>

#include <array>
#include <cstdlib>

#include "base/error.h"
#include "collectives/nccl/nccl_communicator.h"
#include "worker/device/cuda.h"
#include "worker/device/device.h"

namespace lockstep {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;
using c10::cuda::CUDAStream;

// Other batch sizes fit the allocator's cached blocks badly, so the same work can take this much more.
constexpr double kFragmentation = 1.25;
// These are the first compute capabilities whose tensor cores support float16 and bfloat16.
constexpr int kVolta = 7;
constexpr int kAmpere = 8;
constexpr auto kAllPools = static_cast<std::size_t>(c10::CachingAllocator::StatType::AGGREGATE);

void check(cudaError_t status) {
  if (status != cudaSuccess) throw failure("CUDA failed: {}", cudaGetErrorString(status));
}

bool succeeds(const std::function<void()>& action) {
  try {
    action();
    return true;
  } catch (const std::exception&) {
    cudaGetLastError();
    return false;
  }
}

struct MemoryInfo {
  std::size_t free = 0;
  std::size_t total = 0;
};

MemoryInfo memory_info() {
  MemoryInfo info;
  check(cudaMemGetInfo(&info.free, &info.total));
  return info;
}

class CudaEvent : public Event {
 public:
  explicit CudaEvent(CUDAStream stream) : stream_(stream) {
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override { cudaEventDestroy(event_); }

  void record() override { check(cudaEventRecord(event_, stream_)); }

  bool done() override {
    const cudaError_t status = cudaEventQuery(event_);
    if (status != cudaErrorNotReady) check(status);
    return status == cudaSuccess;
  }

  // Makes `other` wait for this event. An event that was never recorded holds nothing back.
  void hold_back(CUDAStream other) { check(cudaStreamWaitEvent(other, event_, 0)); }

 private:
  CUDAStream stream_;
  cudaEvent_t event_ = nullptr;
};

// Copies host -> landing on the copy stream while the previous step computes, then landing -> inputs on the
// compute stream. The second copy lets a CUDA graph read every batch from one address.
class CudaUploader : public Uploader {
 public:
  CudaUploader(CUDAStream compute, CUDAStream copy)
      : compute_(compute), copy_(copy), landed_(copy), moved_on_(compute) {}

  bool idle() override { return landed_.done(); }

  Tensors upload(const Tensors& host, std::int64_t rows) override {
    if (inputs_.empty()) allocate_like(host);
    moved_on_.hold_back(copy_);
    copy_rows(landing_, host, rows, copy_);
    landed_.record();
    landed_.hold_back(compute_);
    copy_rows(inputs_, landing_, rows, compute_);
    moved_on_.record();
    return rows_of(inputs_, 0, rows);
  }

 private:
  // The new memory belongs to the compute stream, which may still be using it for its last owner, so the
  // first copy waits. Freeing it needs no such care, since the compute stream waits for every copy.
  void allocate_like(const Tensors& host) {
    for (const at::Tensor& field : host) {
      const auto options = field.options().device(compute_.device());
      landing_.push_back(field.new_empty(field.sizes(), options));
      inputs_.push_back(field.new_empty(field.sizes(), options));
    }
    moved_on_.record();
  }

  static void copy_rows(const Tensors& to, const Tensors& from, std::int64_t rows, CUDAStream stream) {
    for (std::size_t i = 0; i < to.size(); ++i) {
      const std::size_t bytes = to[i].nbytes() / to[i].size(0) * rows;
      check(cudaMemcpyAsync(to[i].data_ptr(), from[i].const_data_ptr(), bytes, cudaMemcpyDefault, stream));
    }
  }

  CUDAStream compute_;
  CUDAStream copy_;
  CudaEvent landed_;
  CudaEvent moved_on_;
  Tensors landing_;
  Tensors inputs_;
};

// Makes LibTorch refuse an operator that waits for the GPU, before the wait can invalidate a capture.
class NoSynchronisation {
 public:
  NoSynchronisation() { c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_ERROR); }
  NoSynchronisation(const NoSynchronisation&) = delete;
  NoSynchronisation& operator=(const NoSynchronisation&) = delete;
  ~NoSynchronisation() {
    c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED);
  }
};

class CudaDevice : public Device {
 public:
  // All work goes to a dedicated stream, because the default stream can't be captured.
  explicit CudaDevice(c10::DeviceIndex index)
      : compute_(c10::cuda::getStreamFromPool(false, index)),
        copy_(c10::cuda::getStreamFromPool(false, index)),
        generator_(at::cuda::detail::getDefaultCUDAGenerator(index)) {
    c10::cuda::setCurrentCUDAStream(compute_);
  }

  at::Device where() const override { return compute_.device(); }
  std::int64_t memory_bytes() const override { return static_cast<std::int64_t>(memory_info().total); }
  MemoryUse memory_use() const override {
    const auto tensors = allocator::getDeviceStats(compute_.device_index()).allocated_bytes[kAllPools];
    // CUDA's context, NCCL and other processes hold the rest of the GPU's memory.
    const std::int64_t within_reach = static_cast<std::int64_t>(memory_info().free) + reserved_bytes();
    return {tensors.current, tensors.peak, std::min(limit_, within_reach)};
  }
  void reset_peak() override { allocator::resetPeakStats(compute_.device_index()); }
  void limit_memory(std::int64_t bytes) override {
    limit_ = bytes;
    const double share = static_cast<double>(bytes) / static_cast<double>(memory_bytes());
    allocator::setMemoryFraction(std::min(share, 1.0), compute_.device_index());
  }
  bool is_fast_in(at::ScalarType type) const override {
    cudaDeviceProp gpu{};
    check(cudaGetDeviceProperties(&gpu, compute_.device_index()));
    return gpu.major >= (type == at::kBFloat16 ? kAmpere : kVolta);
  }
  // cuDNN takes about a second to plan attention for a new shape. FlashAttention needs no plan.
  void expect_varying_shapes(bool keeps_tuning) override {
    at::globalContext().setSDPUseCuDNN(false);
    if (!keeps_tuning) at::globalContext().setBenchmarkCuDNN(false);
  }
  Stream stream() const override { return compute_.stream(); }
  UpdateKernels kernels() const override { return cuda_update_kernels(); }
  std::unique_ptr<Communicator> connect(Communicator& host, Deadline deadline) override {
    return connect_nccl(host, deadline);
  }

  std::shared_ptr<void> allocate_staging(std::size_t bytes) override {
    const c10::cuda::CUDAGuard guard(where());  // A loader thread would otherwise open a context on GPU 0.
    void* memory = nullptr;
    check(cudaMallocHost(&memory, bytes));
    return {memory, cudaFreeHost};
  }

  std::unique_ptr<Event> make_event() override { return std::make_unique<CudaEvent>(compute_); }
  std::unique_ptr<Uploader> make_uploader() override {
    return std::make_unique<CudaUploader>(compute_, copy_);
  }
  // A graph replay reads the generator's current state, so it draws what an eager step would.
  void seed(std::uint64_t key) override { generator_.set_current_seed(key); }

  bool can_capture() const override { return true; }

  CapturedGraph capture(const std::function<void()>& work, Communicator& peers) override {
    allocator::emptyCache();  // The graph needs a private pool as large as a step.
    const std::int64_t before = reserved_bytes();
    const std::shared_ptr<at::cuda::CUDAGraph> graph(new at::cuda::CUDAGraph, [](at::cuda::CUDAGraph* old) {
      delete old;
      succeeds([] { allocator::emptyCache(); });  // This frees the graph's pool.
    });
    const auto pool = at::cuda::graph_pool_handle();
    try {
      // The capture is thread-local, so that NCCL's and the checkpoint writer's threads can still call CUDA.
      graph->capture_begin(pool, cudaStreamCaptureModeThreadLocal);
      const NoSynchronisation guard;
      work();
    } catch (...) {
      succeeds([&] { peers.wait(stream()); });  // A capture can't end while NCCL's stream is forked from it.
      succeeds([&] { end_capture(*graph, pool); });
      throw;
    }
    end_capture(*graph, pool);
    pool_bytes_ = reserved_bytes() - before;
    return [graph] { graph->replay(); };
  }

  bool has_room_beside_graph() const override {
    const std::int64_t room = std::min<std::int64_t>(memory_info().free, limit_ - reserved_bytes());
    return static_cast<double>(room) >= kFragmentation * static_cast<double>(pool_bytes_);
  }

 private:
  std::int64_t reserved_bytes() const {
    return allocator::getDeviceStats(compute_.device_index()).reserved_bytes[kAllPools].current;
  }

  // If a capture can't end, LibTorch leaves its allocators and generator capturing, and never frees the pool.
  void end_capture(at::cuda::CUDAGraph& graph, c10::MempoolId_t pool) {
    try {
      graph.capture_end();
    } catch (const std::exception&) {
      cudaGetLastError();
      const c10::DeviceIndex index = compute_.device_index();
      if (succeeds([&] { allocator::endAllocateToPool(index, pool); })) {
        allocator::releasePool(index, pool);
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR > 10  // Older versions have no pinned pool for a capture.
        at::HostAllocator& pinned = *at::getHostAllocator(at::kCUDA);
        pinned.end_allocate_to_pool(pool);
        pinned.release_pool(pool);
#endif
        generator_.graphsafe_set_state(at::cuda::detail::createCUDAGenerator(index));
      }
      throw;
    }
  }

  CUDAStream compute_;
  CUDAStream copy_;
  at::Generator generator_;
  std::int64_t limit_ = std::numeric_limits<std::int64_t>::max();
  std::int64_t pool_bytes_ = 0;  // This is the size of the last captured graph's pool.
};

}  // namespace

int cuda_version() { return CUDART_VERSION / 1000; }

GpuSurvey survey_gpus() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    // CUDA reports the same error for a missing driver as for an old one.
    if (status == cudaErrorInsufficientDriver)
      return {{}, fmt::format("this host has no NVIDIA driver for CUDA {}", cuda_version())};
    return {{}, fmt::format("CUDA says: {}", cudaGetErrorString(status))};
  }
  GpuSurvey survey{{}, "CUDA sees no GPU"};
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp gpu{};
    check(cudaGetDeviceProperties(&gpu, index));
    survey.gpus.push_back(
        {gpu.name, fmt::format("{:02x}", fmt::join(std::as_bytes(std::span(gpu.uuid.bytes)), "")),
         fmt::format("{:04x}:{:02x}:{:02x}.0", gpu.pciDomainID, gpu.pciBusID, gpu.pciDeviceID)});
  }
  return survey;
}

std::unique_ptr<Device> open_gpu(int index, const GpuSettings& settings) {
  // cuBLAS is deterministic only with a fixed workspace, and reads this variable when it starts.
  if (settings.deterministic) ::setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", 0);
  at::Context& torch = at::globalContext();
  torch.lazyInitDevice(at::kCUDA);
  torch.setAllowTF32CuBLAS(settings.tf32_products);
  torch.setAllowTF32CuDNN(settings.tf32_cudnn);
  torch.setBenchmarkCuDNN(settings.cudnn_autotune && !settings.deterministic);
  torch.setDeterministicCuDNN(settings.deterministic);
  c10::cuda::set_device(static_cast<c10::DeviceIndex>(index));
  check(cudaSetDevice(index));  // LibTorch skips this call for device 0, but NCCL needs the context.
  return std::make_unique<CudaDevice>(index);
}

}  // namespace lockstep

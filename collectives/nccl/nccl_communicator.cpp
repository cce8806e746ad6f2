#include "collectives/nccl/nccl_communicator.h"

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

#include "base/error.h"
#include "collectives/exchange.h"

namespace lockstep {
namespace {

// ncclCommAbort waits for every CUDA graph that captured the communicator, which a failing process may
// never destroy.
constexpr Seconds kAbortPatience{2};

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw failure("CUDA failed: {}", cudaGetErrorString(status));
}

ncclDataType_t nccl_type(DataType type) {
  switch (type) {
    case DataType::kByte: return ncclUint8;
    case DataType::kInt64: return ncclInt64;
    case DataType::kFloat32: return ncclFloat32;
    case DataType::kFloat64: break;
  }
  return ncclFloat64;
}

// The watchdog's thread may abort while the training thread makes a call. The calls don't block, so the lock
// is never held for long.
struct Handle {
  std::mutex mutex;
  ncclComm_t comm = nullptr;

  ncclComm_t release() {
    const std::scoped_lock lock(mutex);
    return std::exchange(comm, nullptr);
  }
};

// Collectives run on a stream of their own, so that they overlap with backward; events order the two. The
// communicator is non-blocking, which is what lets every wait have a deadline and end in an abort.
class NcclCommunicator : public Communicator {
 public:
  NcclCommunicator(const Communicator& host, Deadline deadline)
      : Communicator(host.rank(), host.size(), deadline) {
    int lowest_priority = 0;
    int highest_priority = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest_priority, &highest_priority));
    check_cuda(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest_priority));
    check_cuda(cudaEventCreateWithFlags(&produced_, cudaEventDisableTiming));
    check_cuda(cudaEventCreateWithFlags(&reduced_, cudaEventDisableTiming));
  }

  ~NcclCommunicator() override {
    NcclCommunicator::abort();
    cudaEventDestroy(reduced_);
    cudaEventDestroy(produced_);
    cudaStreamDestroy(stream_);
  }

  void join(Communicator& host) {
    if (size() == 1) return;
    // Registering a captured collective's buffers is a rendezvous without a deadline, which hangs when the
    // capture has failed on another rank.
    ::setenv("NCCL_GRAPH_REGISTER", "0", /*overwrite=*/0);
    ncclUniqueId id{};
    on_first_rank(host, [&] { check(ncclGetUniqueId(&id)); });
    host.broadcast({&id, sizeof id, DataType::kByte}, 0);
    host.wait();
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    settle(ncclCommInitRankConfig(&handle_->comm, size(), id, rank(), &config));
  }

  std::string_view name() const override { return "NCCL"; }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    void* memory = nullptr;
    check_cuda(cudaMalloc(&memory, bytes));
    return {memory, cudaFree};
  }

  void wait(Stream stream) override {
    // With nothing started, a stream that is being captured would wait on one that is not: an error.
    if (!std::exchange(started_, false)) return;
    check_cuda(cudaEventRecord(reduced_, stream_));
    check_cuda(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), reduced_, 0));
  }

  void close() override {
    if (size() == 1 || failed()) return;
    block_until([this] {
      const cudaError_t status = cudaStreamQuery(stream_);
      if (status != cudaErrorNotReady) check_cuda(status);
      return status == cudaSuccess;
    });
    settle(call(ncclCommFinalize));
    check(ncclCommDestroy(handle_->release()));
  }

 private:
  void start(const Collective& collective, Stream stream) override {
    check_cuda(cudaEventRecord(produced_, static_cast<cudaStream_t>(stream)));
    check_cuda(cudaStreamWaitEvent(stream_, produced_, 0));
    settle(call([&](ncclComm_t comm) { return enqueue(collective, comm); }));
    started_ = true;
  }

  ncclResult_t call(const std::function<ncclResult_t(ncclComm_t)>& function) {
    const std::scoped_lock lock(handle_->mutex);
    if (handle_->comm == nullptr) throw Error(ExitCode::kRankLost, "NCCL was aborted");
    return function(handle_->comm);
  }

  ncclResult_t enqueue(const Collective& collective, ncclComm_t comm) {
    const auto [data, count, type] = collective.buffer;
    switch (collective.kind) {
      case Collective::Kind::kAllReduce:
        return ncclAllReduce(data, data, count, nccl_type(type), ncclSum, comm, stream_);
      case Collective::Kind::kBroadcast:
        return ncclBroadcast(data, data, count, nccl_type(type), collective.root, comm, stream_);
      case Collective::Kind::kAllToAll: return enqueue_all_to_all(collective, comm);
      case Collective::Kind::kAllGather:
      case Collective::Kind::kReduceScatter: break;
    }
    const std::size_t part = count / size();
    void* local = static_cast<std::byte*>(data) + (rank() * part * size_of(type));
    if (collective.kind == Collective::Kind::kAllGather)
      return ncclAllGather(local, data, part, nccl_type(type), comm, stream_);
    return ncclReduceScatter(data, local, part, nccl_type(type), ncclSum, comm, stream_);
  }

  ncclResult_t enqueue_all_to_all(const Collective& collective, ncclComm_t comm) {
    const auto [data, count, type] = collective.buffer;
    const std::size_t part = count / size();
    check(ncclGroupStart());
    for (int peer = 0; peer < size(); ++peer) {
      const std::size_t offset = peer * part * size_of(type);
      check(ncclSend(static_cast<std::byte*>(data) + offset, part, nccl_type(type), peer, comm, stream_));
      check(ncclRecv(static_cast<std::byte*>(collective.received) + offset, part, nccl_type(type), peer, comm,
                     stream_));
    }
    return ncclGroupEnd();
  }

  // A call that is in progress may not have its kernel on the stream yet: an event recorded now would come
  // before it, and another call would be refused.
  void settle(ncclResult_t status) {
    if (check(status) == ncclInProgress) block_until([this] { return state() == ncclSuccess; });
  }

  ncclResult_t state() {
    ncclResult_t status = ncclSuccess;
    check(call([&](ncclComm_t comm) { return ncclCommGetAsyncError(comm, &status); }));
    return check(status);
  }

  void check_health() override {
    if (size() > 1) state();
  }

  static ncclResult_t check(ncclResult_t status) {
    if (status == ncclSuccess || status == ncclInProgress) return status;
    const bool peer_or_network = status == ncclRemoteError || status == ncclSystemError;
    throw Error(peer_or_network ? ExitCode::kRankLost : ExitCode::kFailed,
                fmt::format("NCCL failed: {} ({})", ncclGetErrorString(status), ncclGetLastError(nullptr)));
  }

  void abort() override {
    std::packaged_task<void()> task([handle = handle_] {
      if (ncclComm_t comm = handle->release()) ncclCommAbort(comm);
    });
    const auto aborted = task.get_future();
    std::thread(std::move(task)).detach();
    aborted.wait_for(kAbortPatience);
  }

  std::shared_ptr<Handle> handle_ = std::make_shared<Handle>();
  cudaStream_t stream_ = nullptr;
  // A stream's wait takes an event as it stands then, so one of each serves all collectives.
  cudaEvent_t produced_ = nullptr;
  cudaEvent_t reduced_ = nullptr;
  bool started_ = false;
};

}  // namespace

std::unique_ptr<Communicator> connect_nccl(Communicator& host, Deadline deadline) {
  auto communicator = std::make_unique<NcclCommunicator>(host, deadline);
  communicator->join(host);
  return communicator;
}

}  // namespace lockstep

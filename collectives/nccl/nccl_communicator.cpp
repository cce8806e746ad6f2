#include "collectives/nccl/nccl_communicator.h"

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <array>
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
// Tickets take the events in turn. One whose event was reused waits for a later collective, which is safe.
constexpr std::size_t kEvents = 64;

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw failure("CUDA failed: {}", cudaGetErrorString(status));
}

ncclDataType_t nccl_type(DataType type) {
  switch (type) {
    case DataType::kByte: return ncclUint8;
    case DataType::kInt64: return ncclInt64;
    case DataType::kFloat16: return ncclFloat16;
    case DataType::kBFloat16: return ncclBfloat16;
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
  NcclCommunicator(Communicator& host, Deadline deadline)
      : Communicator(host.rank(), host.size(), deadline), host_(host) {
    int lowest_priority = 0;
    int highest_priority = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest_priority, &highest_priority));
    check_cuda(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest_priority));
    check_cuda(cudaEventCreateWithFlags(&produced_, cudaEventDisableTiming));
    for (cudaEvent_t& event : finished_) check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  }

  ~NcclCommunicator() override {
    NcclCommunicator::abort();
    for (cudaEvent_t event : finished_) cudaEventDestroy(event);
    cudaEventDestroy(produced_);
    cudaStreamDestroy(stream_);
  }

  void join() {
    if (size() == 1) return;
    // Registering a captured collective's buffers is a rendezvous without a deadline, which hangs when the
    // capture has failed on another rank.
    ::setenv("NCCL_GRAPH_REGISTER", "0", /*overwrite=*/0);
    ncclUniqueId id{};
    on_first_rank(host_, [&] { check(ncclGetUniqueId(&id)); });
    host_.broadcast({&id, sizeof id, DataType::kByte}, 0);
    host_.wait();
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

  void wait_for(Ticket ticket, Stream stream) override {
    // It is an error for a stream that is being captured to wait on an event from before the capture.
    if (ticket <= awaited_) return;
    awaited_ = ticket;
    check_cuda(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), finished_[ticket % kEvents], 0));
  }

  std::unique_ptr<Communicator> split(int colour) override {
    std::unique_ptr<Communicator> hosts = host_.split(colour);
    auto group = std::make_unique<NcclCommunicator>(*hosts, deadline());
    group->split_host_ = std::move(hosts);
    group->join();
    return group;
  }

  void close() override {
    if (split_host_) split_host_->close();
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
  void start(const Collective& collective, Ticket ticket, Stream stream) override {
    check_cuda(cudaEventRecord(produced_, static_cast<cudaStream_t>(stream)));
    check_cuda(cudaStreamWaitEvent(stream_, produced_, 0));
    settle(call([&](ncclComm_t comm) { return enqueue(collective, comm); }));
    check_cuda(cudaEventRecord(finished_[ticket % kEvents], stream_));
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

  // Waits for an NCCL call that is in progress, whose kernel may not be on the stream yet. An event recorded
  // earlier would come before the kernel, and another call would be refused.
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

  Communicator& host_;
  std::unique_ptr<Communicator> split_host_;  // A group that split() has made owns its host communicator.
  std::shared_ptr<Handle> handle_ = std::make_shared<Handle>();
  cudaStream_t stream_ = nullptr;
  // cudaStreamWaitEvent takes the event's state at the time of the call, so one event serves all collectives.
  cudaEvent_t produced_ = nullptr;
  std::array<cudaEvent_t, kEvents> finished_{};
  Ticket awaited_ = 0;
};

}  // namespace

std::unique_ptr<Communicator> connect_nccl(Communicator& host, Deadline deadline) {
  auto communicator = std::make_unique<NcclCommunicator>(host, deadline);
  communicator->join();
  return communicator;
}

}  // namespace lockstep

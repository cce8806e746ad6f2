#include "double.h"

#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's and NCCL's.
struct CUstream_st {
  std::vector<std::function<bool()>> work;  // false means not yet
  std::size_t finished = 0;

  bool run_to(std::size_t end) {
    while (finished < end && work[finished]()) ++finished;
    return finished >= end;
  }
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  std::size_t position = 0;
};

struct ncclComm {
  int rank;
  MPI_Comm ranks;
  int polls_left = 0;
  std::function<void()> on_completion;
};
// NOLINTEND(readability-identifier-naming)

namespace {

using nccl_double::script;

constexpr char kIdByte = 42;

ncclResult_t begin_call(ncclComm_t comm, std::function<void()> on_completion) {
  if (comm->on_completion) return ncclInvalidArgument;
  comm->polls_left = 3;
  comm->on_completion = std::move(on_completion);
  return ncclInProgress;
}

ncclResult_t launch(ncclComm_t comm, cudaStream_t stream, const std::function<void()>& kernel) {
  return begin_call(comm, [=] {
    stream->work.emplace_back([=] {
      if (!script().kernels_hang) kernel();
      return !script().kernels_hang;
    });
  });
}

MPI_Datatype mpi_type(ncclDataType_t type) {
  if (type == ncclUint8) return MPI_UINT8_T;
  if (type == ncclFloat16 || type == ncclBfloat16) return MPI_UINT16_T;
  return type == ncclInt64 ? MPI_INT64_T : type == ncclFloat32 ? MPI_FLOAT : MPI_DOUBLE;
}

template <typename T>
void sum_as_floats(void* data, std::size_t count, MPI_Comm ranks) {
  std::vector<float> sums(static_cast<T*>(data), static_cast<T*>(data) + count);
  MPI_Allreduce(MPI_IN_PLACE, sums.data(), static_cast<int>(count), MPI_FLOAT, MPI_SUM, ranks);
  std::ranges::transform(sums, static_cast<T*>(data), [](float sum) { return static_cast<T>(sum); });
}

int world_rank() {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

// The ranks of a new communicator learn of each other from `root`, which has made its id.
MPI_Comm meet(int root, int rank, int size) {
  constexpr int kTag = 1;
  std::vector<int> members(size, world_rank());
  for (int other = 1; rank == 0 && other < size; ++other)
    MPI_Recv(&members[other], 1, MPI_INT, MPI_ANY_SOURCE, kTag + other, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  for (int other = 1; rank == 0 && other < size; ++other)
    MPI_Send(members.data(), size, MPI_INT, members[other], kTag, MPI_COMM_WORLD);
  if (rank > 0) {
    MPI_Send(members.data(), 1, MPI_INT, root, kTag + rank, MPI_COMM_WORLD);
    MPI_Recv(members.data(), size, MPI_INT, root, kTag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  MPI_Group group = MPI_GROUP_NULL;
  MPI_Comm_group(MPI_COMM_WORLD, &group);
  MPI_Group_incl(group, size, members.data(), &group);
  MPI_Comm ranks = MPI_COMM_NULL;
  MPI_Comm_create_group(MPI_COMM_WORLD, group, 0, &ranks);
  return ranks;
}

// The sends and receives since ncclGroupStart().
struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<std::function<void(MPI_Request*)>> transfers;
} group;

ncclResult_t add_to_group(ncclComm_t comm, cudaStream_t stream, std::function<void(MPI_Request*)> transfer) {
  group.comm = comm;
  group.stream = stream;
  group.transfers.push_back(std::move(transfer));
  return ncclSuccess;
}

cudaError_t succeed(const std::function<void()>& action) {
  action();
  return cudaSuccess;
}

}  // namespace

nccl_double::Script& nccl_double::script() {
  static Script instance;
  return instance;
}

void nccl_double::reset() {
  std::destroy_at(&script());
  std::construct_at(&script());
}

const char* cudaGetErrorString(cudaError_t /*status*/) { return "not ready"; }
cudaError_t cudaGetDeviceCount(int* count) {
  return succeed([=] { *count = 1; });
}
cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return succeed([=] { *lowest = *highest = 0; });
}
cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  return succeed([=] { *memory = std::calloc(bytes + 1, 1); });
}
cudaError_t cudaFree(void* memory) {
  return succeed([=] { std::free(memory); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  stream->work.emplace_back([=] {
    std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
    return true;
  });
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*priority*/) {
  return succeed([=] { *stream = new CUstream_st; });
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return succeed([=] { delete stream; });
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return stream->run_to(stream->work.size()) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  stream->work.emplace_back(
      [point = *event] { return point.stream == nullptr || point.stream->run_to(point.position); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return succeed([=] { *event = new CUevent_st; });
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return succeed([=] { delete event; });
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return succeed([=] { *event = {stream, stream->work.size()}; });
}

const char* ncclGetErrorString(ncclResult_t status) {
  return status == ncclRemoteError ? "remote process exited" : "invalid argument";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "from the double"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  id->internal.fill(kIdByte);
  id->internal.front() = static_cast<char>(world_rank());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->blocking != 0 || id.internal.back() != kIdByte) return ncclInvalidArgument;
  *comm = new ncclComm{rank, meet(id.internal.front(), rank, ranks)};
  return begin_call(*comm, [] {});
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  if (comm->on_completion && !script().calls_stay_in_progress && --comm->polls_left == 0)
    std::exchange(comm->on_completion, {})();
  *status = comm->on_completion ? ncclInProgress : script().background_error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return begin_call(comm, [] { script().ending += "finalize "; });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  script().ending += "destroy ";
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const bool hangs = script().abort_hangs;
  delete comm;
  ++script().aborts;
  if (hangs) std::this_thread::sleep_for(std::chrono::hours(1));
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t /*op*/, ncclComm_t comm, cudaStream_t stream) {
  if (from != to) return ncclInvalidArgument;
  return launch(comm, stream, [=] {
    if (type == ncclFloat16) return sum_as_floats<_Float16>(to, count, comm->ranks);
    if (type == ncclBfloat16) return sum_as_floats<__bf16>(to, count, comm->ranks);
    MPI_Allreduce(MPI_IN_PLACE, to, static_cast<int>(count), mpi_type(type), MPI_SUM, comm->ranks);
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  if (from != to) return ncclInvalidArgument;
  return launch(comm, stream,
                [=] { MPI_Bcast(to, static_cast<int>(count), mpi_type(type), root, comm->ranks); });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t /*op*/, ncclComm_t comm, cudaStream_t stream) {
  int bytes = 0;
  MPI_Type_size(mpi_type(type), &bytes);
  if (to != static_cast<const char*>(from) + (comm->rank * count * bytes)) return ncclInvalidArgument;
  return launch(comm, stream, [=] {
    std::vector<char> sum(count * bytes);
    MPI_Reduce_scatter_block(from, sum.data(), static_cast<int>(count), mpi_type(type), MPI_SUM, comm->ranks);
    std::ranges::copy(sum, static_cast<char*>(to));
  });
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  int bytes = 0;
  MPI_Type_size(mpi_type(type), &bytes);
  if (from != static_cast<char*>(to) + (comm->rank * count * bytes)) return ncclInvalidArgument;
  return launch(comm, stream, [=] {
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, to, static_cast<int>(count), mpi_type(type),
                  comm->ranks);
  });
}

ncclResult_t ncclGroupStart() {
  group = {};
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group(comm, stream, [=](MPI_Request* request) {
    MPI_Isend(from, static_cast<int>(count), mpi_type(type), peer, 0, comm->ranks, request);
  });
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group(comm, stream, [=](MPI_Request* request) {
    MPI_Irecv(to, static_cast<int>(count), mpi_type(type), peer, 0, comm->ranks, request);
  });
}

ncclResult_t ncclGroupEnd() {
  return launch(group.comm, group.stream, [transfers = group.transfers] {
    std::vector<MPI_Request> requests(transfers.size());
    for (std::size_t i = 0; i < transfers.size(); ++i) transfers[i](&requests[i]);
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
  });
}

// NCCL over MPI. No data moves, but a collective finishes only when every rank has issued it, and ranks that
// issue different ones abort. tests/collectives/double has the double that moves data.

#include <mpi.h>
#include <nccl.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <filesystem>

#include "double.h"

struct ncclComm {
  MPI_Comm ranks;
};

namespace {

using namespace cuda_double;

struct Meeting {
  std::string description;
  std::array<std::uint64_t, 2> bounds;  // the largest hash of any rank's description, and of its complement
  MPI_Request request;
};

std::deque<Meeting> meetings;  // unfinished, oldest first
std::size_t finished = 0;
std::atomic<bool> aborted = false;  // by any thread, while another may wait under the lock

// NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker): collectives_finished() completes the request.
void meet(MPI_Comm ranks, const std::string& description) {
  const std::uint64_t hash = std::hash<std::string>()(description);
  Meeting& meeting = meetings.emplace_back(description, std::array{hash, ~hash});
  MPI_Iallreduce(MPI_IN_PLACE, meeting.bounds.data(), 2, MPI_UINT64_T, MPI_MAX, ranks, &meeting.request);
}
// NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker)

ncclResult_t collective(const char* name, const void* from, const void* to, std::size_t count,
                        ncclDataType_t type, ncclComm_t comm, cudaStream_t stream) {
  const std::string description =
      std::string("collective ") + name + " " + std::to_string(count) + " of type " + std::to_string(type);
  const Work work{description, {from, to}, [=, ranks = comm->ranks] { meet(ranks, description); }};
  return call(name, [&] { enqueue(stream, work); }) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

}  // namespace

std::size_t cuda_double::collectives_started() { return finished + meetings.size(); }

std::size_t cuda_double::collectives_finished() {
  if (aborted) {
    // MPI still refers to the unfinished meetings, so they stay.
    reach_statuses(collectives_started());
    return collectives_started();
  }
  for (int done = 0; !meetings.empty(); meetings.pop_front(), ++finished) {
    Meeting& oldest = meetings.front();
    MPI_Test(&oldest.request, &done, MPI_STATUS_IGNORE);
    if (done == 0) break;
    if (oldest.bounds[0] == ~oldest.bounds[1]) continue;
    std::fprintf(stderr, "the ranks' collectives differ; this one's is: %s\n", oldest.description.c_str());
    std::abort();
  }
  reach_statuses(finished);
  return finished;
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return "from the double"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int /*ranks*/, ncclUniqueId /*id*/, int /*rank*/,
                                    ncclConfig_t* /*config*/) {
  log("connect NCCL_GRAPH_REGISTER=" + std::to_string(setting("NCCL_GRAPH_REGISTER").value_or(1)));
  *comm = new ncclComm;
  MPI_Comm_dup(MPI_COMM_WORLD, &(*comm)->ranks);
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*comm*/, ncclResult_t* status) {
  const char* trigger = std::getenv("DOUBLE_REMOTE_ERROR");
  const bool has_failed = trigger != nullptr &&
                          setting("OMPI_COMM_WORLD_RANK") == setting("DOUBLE_FAIL_RANK") &&
                          std::filesystem::exists(trigger);
  *status = has_failed ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

// It needs every rank, so it never ends once a peer has aborted.
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  meet(comm->ranks, __func__);
  wait_for_device(__func__);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  log("abort");
  aborted = true;
  return ncclCommDestroy(comm);
}

ncclResult_t ncclAllReduce(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclRedOp_t /*op*/, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, from, to, count, type, comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type, int /*root*/,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, from, to, count, type, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, std::size_t count, ncclDataType_t type,
                               ncclRedOp_t /*op*/, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, from, to, count, type, comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, std::size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, from, to, count, type, comm, stream);
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

// In an all-to-all, each rank makes as many of these as any other.
ncclResult_t ncclSend(const void* from, std::size_t count, ncclDataType_t type, int /*peer*/, ncclComm_t comm,
                      cudaStream_t stream) {
  return collective(__func__, from, from, count, type, comm, stream);
}

ncclResult_t ncclRecv(void* to, std::size_t count, ncclDataType_t type, int /*peer*/, ncclComm_t comm,
                      cudaStream_t stream) {
  return collective(__func__, to, to, count, type, comm, stream);
}

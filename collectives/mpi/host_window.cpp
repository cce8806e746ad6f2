#include "collectives/mpi/host_window.h"

#include <algorithm>
#include <atomic>
#include <filesystem>

#include "base/error.h"
#include "base/text.h"
#include "collectives/mpi/shared_region.h"

namespace lockstep {
namespace {

constexpr std::size_t kPageBytes = 4096;
// A segment has one page for the counter and one for alignment, besides the staging buffers.
constexpr std::size_t kSegmentBytes = (2 * kPageBytes) + (2 * HostWindow::kStagingBytes);
// The window asks for spare room, because MPI's own buffers grow in the same file system.
constexpr std::size_t kRoomFactor = 2;

std::atomic_ref<std::uint64_t> counter_in(std::byte* segment) {
  return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(segment));
}

int over_all_ranks(int value, MPI_Op operation) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, operation, MPI_COMM_WORLD);
  return value;
}

// Ranks in containers of their own may share /dev/shm, and yet not see each other's processes.
bool can_reach_regions(MPI_Comm host, int rank, int size) {
  std::optional<SharedRegion> probe;
  std::vector<SharedRegion::Address> addresses(size);
  const auto succeeds = [](const auto& action) {
    try {
      action();
      return true;
    } catch (const Error&) {
      return false;
    }
  };
  const bool made = succeeds([&] { addresses[rank] = probe.emplace(kPageBytes).address(); });
  MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, addresses.data(), sizeof addresses[0], MPI_BYTE, host);
  return over_all_ranks(made && succeeds([&] { probe->attach(addresses, rank); }) ? 1 : 0, MPI_MIN) == 1;
}

}  // namespace

std::unique_ptr<HostWindow> HostWindow::open(MPI_Comm host, bool wanted, std::string& why) {
  int size = 0;
  int world_rank = 0;
  int world_size = 0;
  auto self = std::make_unique<HostWindow>();
  MPI_Comm_size(host, &size);
  MPI_Comm_rank(host, &self->rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  MPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
  if (over_all_ranks(wanted ? 1 : 0, MPI_MIN) == 0 || over_all_ranks(size, MPI_MAX) == 1) return nullptr;

  // The free space is checked first, because a full tmpfs shows only later, as a bus error.
  const std::string folder = environment_value("OMPI_MCA_osc_sm_backing_directory").value_or("/dev/shm");
  std::error_code error;
  const std::uintmax_t available = std::filesystem::space(folder, error).available;
  const bool room = size == 1 || (!error && available >= kRoomFactor * kSegmentBytes * size);
  if (over_all_ranks(room ? 1 : 0, MPI_MIN) == 0) {
    why = fmt::format("{} on a host has less than {} MiB free per rank", folder,
                      kRoomFactor * kSegmentBytes >> 20);
    return nullptr;
  }
  void* local = nullptr;
  MPI_Comm_set_errhandler(host, MPI_ERRORS_RETURN);
  const int status = MPI_Win_allocate_shared(kSegmentBytes, 1, MPI_INFO_NULL, host,
                                             static_cast<void*>(&local), &self->window_);
  if (over_all_ranks(status == MPI_SUCCESS ? 1 : 0, MPI_MIN) == 0) {
    why = "this MPI gives no shared-memory window";
    return nullptr;
  }

  for (int rank = 0; rank < size; ++rank) {
    MPI_Aint bytes = 0;
    int unit = 0;
    std::byte* segment = nullptr;
    MPI_Win_shared_query(self->window_, rank, &bytes, &unit, static_cast<void*>(&segment));
    self->segments_.push_back(segment + (-reinterpret_cast<std::uintptr_t>(segment) % kPageBytes));
  }
  counter_in(self->segments_[self->rank_]).store(0);
  self->lanes_ = over_all_ranks(size, MPI_MIN);  // This is also the barrier after the counters' reset.
  self->regions_reachable_ = can_reach_regions(host, self->rank_, size);
  if (size < world_size) {
    MPI_Comm_split(MPI_COMM_WORLD, self->rank_ < self->lanes_ ? self->rank_ : MPI_UNDEFINED, world_rank,
                   &self->across_hosts_);
    if (self->across_hosts_ != MPI_COMM_NULL) MPI_Comm_set_errhandler(self->across_hosts_, MPI_ERRORS_RETURN);
  }
  return self;
}

void HostWindow::close() {
  if (across_hosts_ != MPI_COMM_NULL) MPI_Comm_free(&across_hosts_);
  MPI_Win_free(&window_);
}

std::byte* HostWindow::staging_buffer(int owner, std::uint64_t round) const {
  return segments_[owner] + kPageBytes + (round % 2 * kStagingBytes);
}

void HostWindow::arrive() { counter_in(segments_[rank_]).store(++arrivals_, std::memory_order_release); }

bool HostWindow::all_arrived() const {
  return std::ranges::all_of(segments_, [this](std::byte* segment) {
    return counter_in(segment).load(std::memory_order_acquire) >= arrivals_;
  });
}

}  // namespace lockstep

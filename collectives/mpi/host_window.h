#pragma once

#include <mpi.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace lockstep {

// A HostWindow is memory that the ranks of a host share, with a counter and two staging buffers for each. Its
// size does not depend on the model's, so it fits a container's /dev/shm, and what passes through it stays in
// the cache.
class HostWindow {
 public:
  static constexpr std::size_t kStagingBytes = std::size_t{1} << 20;

  // Opens the window in a blocking collective over all ranks. Returns null on every rank if any host can't
  // have one, and puts the reason in `why` unless a window would gain nothing.
  static std::unique_ptr<HostWindow> open(MPI_Comm host, bool wanted, std::string& why);
  // Frees the window on all ranks together. The destructor talks to no peer.
  void close();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(segments_.size()); }
  // The first lanes() ranks of each host own a part of every sum, and reduce it with the same local rank of
  // the other hosts.
  int lanes() const { return lanes_; }
  // Returns whether each rank can map the SharedRegions of the others on its host.
  bool regions_reachable() const { return regions_reachable_; }
  // Returns this lane's communicator across hosts, or MPI_COMM_NULL on one host or for a rank without a lane.
  MPI_Comm across_hosts() const { return across_hosts_; }

  // Rounds alternate between a rank's two buffers, and only that rank writes them. It may write one again
  // after the barrier that follows its readers' barrier.
  std::byte* staging_buffer(int owner, std::uint64_t round) const;

  // arrive() and all_arrived() form a barrier that does not block.
  void arrive();
  bool all_arrived() const;

 private:
  MPI_Win window_ = MPI_WIN_NULL;
  MPI_Comm across_hosts_ = MPI_COMM_NULL;
  std::vector<std::byte*> segments_;
  int rank_ = 0;
  int lanes_ = 1;
  bool regions_reachable_ = false;
  std::uint64_t arrivals_ = 0;
};

}  // namespace lockstep

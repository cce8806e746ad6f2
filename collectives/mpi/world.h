#pragma once

#include <memory>
#include <optional>

#include "collectives/communicator.h"

namespace lockstep {

// This process's place in the job, as its launcher's environment states it. Known before MPI starts.
struct Launch {
  std::string_view launcher;
  int rank = 0;
  int size = 1;
  std::optional<int> local_size;  // on this host
};
std::optional<Launch> launch_from_environment();

class HostWindow;

// MPI's lifetime. One per process.
class World {
 public:
  // Blocks until all ranks have come, with no deadline of its own. Throws bad input when the launcher
  // started several processes but MPI joins none of them. `on_all_started` comes between the
  // launcher's word that all ranks are there and the first use of the network between them.
  // With `share_memory`, the ranks of a host add up in shared memory, where there is room for it.
  explicit World(bool share_memory = true, const std::function<void()>& on_all_started = [] {});
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  int rank() const { return rank_; }
  int size() const { return size_; }
  int local_rank() const { return local_rank_; }
  int local_size() const { return local_size_; }

  // For host memory. Only one may be in use at a time.
  std::unique_ptr<Communicator> connect(Deadline deadline) const;

  // On all ranks together. A rank that fails alone just exits, and its launcher ends the rest.
  void leave();

 private:
  int rank_ = 0;
  int size_ = 1;
  int local_rank_ = 0;
  int local_size_ = 1;
  std::unique_ptr<HostWindow> window_;
};

}  // namespace lockstep

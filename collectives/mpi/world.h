#pragma once

#include <memory>
#include <optional>

#include "collectives/communicator.h"

namespace lockstep {

// A Launch is this process's place in the job, read from the launcher's environment before MPI starts.
struct Launch {
  std::string_view launcher;
  int rank = 0;
  int size = 1;
  std::optional<int> local_size;  // ranks on this host
};
std::optional<Launch> launch_from_environment();

class HostWindow;

// A World initialises and finalises MPI. A process has only one.
class World {
 public:
  // Blocks, with no deadline, until all ranks have come. Throws bad input when the launcher started several
  // processes but MPI joins none of them. `on_all_started` is called after the launcher has confirmed that
  // all ranks are there, and before the first use of the network between them. With `share_memory`, the ranks
  // of a host reduce in shared memory, where there is room for it.
  explicit World(bool share_memory = true, const std::function<void()>& on_all_started = [] {});
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World();

  int rank() const { return rank_; }
  int size() const { return size_; }
  int local_rank() const { return local_rank_; }
  int local_size() const { return local_size_; }

  // Returns a communicator for host memory. Only one may be in use at a time.
  std::unique_ptr<Communicator> connect(Deadline deadline) const;

  // Finalises MPI on all ranks together. A rank that fails alone just exits, and its launcher ends the rest.
  void leave();

 private:
  int rank_ = 0;
  int size_ = 1;
  int local_rank_ = 0;
  int local_size_ = 1;
  std::unique_ptr<HostWindow> window_;
};

}  // namespace lockstep

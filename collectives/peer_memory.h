#pragma once

#include <memory>
#include <vector>

#include "collectives/communicator.h"

namespace lockstep {

class SharedRegion;

// Zeroed memory of the same size on each rank, which the others on its host can read even after it has died.
class PeerMemory {
 public:
  explicit PeerMemory(std::size_t bytes);

  std::shared_ptr<void> local() const;
  // Collective.
  void attach(Communicator& host);
  // By rank. Empty until attach(), and if any is out of reach.
  const std::vector<std::shared_ptr<std::byte>>& of_all() const { return of_all_; }

 private:
  std::size_t bytes_;
  std::shared_ptr<SharedRegion> region_;
  std::vector<std::shared_ptr<std::byte>> of_all_;
};

}  // namespace lockstep

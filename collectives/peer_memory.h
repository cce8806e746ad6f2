#pragma once

#include <memory>
#include <vector>

#include "collectives/communicator.h"

namespace lockstep {

class SharedRegion;

// PeerMemory is zeroed memory of one size on each rank. The host's other ranks can read it after a rank dies.
class PeerMemory {
 public:
  explicit PeerMemory(std::size_t bytes);

  std::shared_ptr<void> local() const;
  // Maps the other ranks' memory. All ranks call this together.
  void attach(Communicator& host);
  // Returns each rank's memory, indexed by rank. It is empty before attach(), and if any is out of reach.
  const std::vector<std::shared_ptr<std::byte>>& of_all() const { return of_all_; }

 private:
  std::size_t bytes_;
  std::shared_ptr<SharedRegion> region_;
  std::vector<std::shared_ptr<std::byte>> of_all_;
};

}  // namespace lockstep

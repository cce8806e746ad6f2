#pragma once

#include "collectives/communicator.h"

namespace lockstep {

// Memory with the same content on every rank, of which each host holds one copy. A rank that can't reach its
// host's copy, as from another container, holds its own.
class HostCopy {
 public:
  // Collective.
  HostCopy(Communicator& host, std::size_t bytes);

  const std::shared_ptr<void>& memory() const { return memory_; }
  // How many ranks hold this copy.
  int sharers() const { return sharers_; }
  // Collective: gives every copy what rank 0 has written. No rank may write afterwards.
  void broadcast() const;

 private:
  Communicator& host_;
  std::size_t bytes_;
  std::shared_ptr<void> memory_;
  int owner_;  // the rank that fills this copy
  int sharers_;
};

}  // namespace lockstep

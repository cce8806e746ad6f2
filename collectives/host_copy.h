#pragma once

#include "collectives/communicator.h"

namespace lockstep {

// A HostCopy is memory with the same content on every rank, of which each host holds one copy. A rank that
// can't reach its host's copy, as from another container, holds a private one.
class HostCopy {
 public:
  // All ranks must call the constructor together.
  HostCopy(Communicator& host, std::size_t bytes);

  const std::shared_ptr<void>& memory() const { return memory_; }
  int sharers() const { return sharers_; }
  // Gives every copy what rank 0 has written. All ranks call this together, and none may write afterwards.
  void broadcast() const;

 private:
  Communicator& host_;
  std::size_t bytes_;
  std::shared_ptr<void> memory_;
  int owner_;  // The owner is the rank that fills this copy.
  int sharers_;
};

}  // namespace lockstep

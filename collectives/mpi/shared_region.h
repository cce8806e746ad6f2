#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "base/files.h"

namespace lockstep {

// Memory that the other ranks of a host can map, so that a collective reads and writes it where it lies. It
// is an anonymous file: no limit of /dev/shm applies, making one needs no collective, and a kill leaves
// nothing.
class SharedRegion {
 public:
  // How a peer finds it.
  struct Address {
    int process;
    int descriptor;
    std::uint64_t inode;  // tells it from what that process has in another PID namespace
  };

  explicit SharedRegion(std::size_t bytes);

  Address address() const { return address_; }
  std::byte* data() const { return local_.get(); }
  bool holds(const void* place) const;

  // Maps the region of the same size that each rank made at the same point. Throws if one is out of reach.
  void attach(const std::vector<Address>& addresses, int this_rank);
  // Maps the region of `bytes` that another process of this host has made. Null if it is out of reach.
  static std::shared_ptr<std::byte> map_peer(const Address& address, std::size_t bytes);
  // What is `place` in this region, in that of `rank`.
  std::byte* in_rank(int rank, const void* place) const;

  bool announced = false;  // whether attach() has been queued

 private:
  std::size_t bytes_;
  Descriptor file_;
  Address address_{};
  std::shared_ptr<std::byte> local_;
  std::vector<std::shared_ptr<std::byte>> by_rank_;
};

}  // namespace lockstep

#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "base/files.h"

namespace lockstep {

// A SharedRegion is memory that the other ranks of a host can map, so that a collective works on it in place.
// It is an anonymous file: no limit of /dev/shm applies, making one needs no collective, and a killed process
// leaves nothing behind.
class SharedRegion {
 public:
  // A peer finds the region by its Address.
  struct Address {
    int process;
    int descriptor;
    std::uint64_t inode;  // The inode guards against a process with the same id in another PID namespace.
  };

  explicit SharedRegion(std::size_t bytes);

  Address address() const { return address_; }
  std::byte* data() const { return local_.get(); }
  bool holds(const void* place) const;

  // Maps the region of the same size that each rank made at the same point. Throws if one is out of reach.
  void attach(const std::vector<Address>& addresses, int this_rank);
  // Maps a region of `bytes` that another process on this host made. Returns null if it is out of reach.
  static std::shared_ptr<std::byte> map_peer(const Address& address, std::size_t bytes);
  // Translates `place`, an address in this region, to the same offset in the region of `rank`.
  std::byte* in_rank(int rank, const void* place) const;

  bool announced = false;  // This becomes true once attach() has been queued.

 private:
  std::size_t bytes_;
  Descriptor file_;
  Address address_{};
  std::shared_ptr<std::byte> local_;
  std::vector<std::shared_ptr<std::byte>> by_rank_;
};

}  // namespace lockstep

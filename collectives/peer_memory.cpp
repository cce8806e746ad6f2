#include "collectives/peer_memory.h"

#include <algorithm>

#include "collectives/exchange.h"
#include "collectives/mpi/shared_region.h"

namespace lockstep {

PeerMemory::PeerMemory(std::size_t bytes) : bytes_(bytes), region_(std::make_shared<SharedRegion>(bytes)) {}

std::shared_ptr<void> PeerMemory::local() const { return {region_, region_->data()}; }

void PeerMemory::attach(Communicator& host) {
  of_all_.clear();
  for (const SharedRegion::Address& address : gather_values(host, region_->address()))
    of_all_.push_back(SharedRegion::map_peer(address, bytes_));
  if (std::ranges::count(of_all_, std::shared_ptr<std::byte>()) > 0) of_all_.clear();
}

}  // namespace lockstep

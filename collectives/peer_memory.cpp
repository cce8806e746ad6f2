#include "collectives/peer_memory.h"

#include <algorithm>
#include <cstring>

#include "collectives/exchange.h"
#include "collectives/mpi/shared_region.h"

namespace lockstep {

PeerMemory::PeerMemory(std::size_t bytes) : bytes_(bytes), region_(std::make_shared<SharedRegion>(bytes)) {}

std::shared_ptr<void> PeerMemory::own() const { return {region_, region_->data()}; }

void PeerMemory::attach(Communicator& host) {
  SharedRegion::Address address = region_->address();
  of_all_.clear();
  for (const std::string& bytes : gather_texts(host, bytes_of(std::span(&address, 1)))) {
    std::memcpy(&address, bytes.data(), sizeof address);
    of_all_.push_back(SharedRegion::map_peer(address, bytes_));
  }
  if (std::ranges::count(of_all_, std::shared_ptr<std::byte>()) > 0) of_all_.clear();
}

}  // namespace lockstep

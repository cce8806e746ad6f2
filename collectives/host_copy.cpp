#include "collectives/host_copy.h"

#include <algorithm>

#include "base/error.h"
#include "collectives/exchange.h"
#include "collectives/mpi/shared_region.h"

namespace lockstep {
namespace {

constexpr std::size_t kPieceBytes = std::size_t{16} << 20;

// Returns a new region, or null if the system has no shared memory to give.
std::shared_ptr<SharedRegion> try_region(std::size_t bytes) {
  try {
    return std::make_shared<SharedRegion>(bytes);
  } catch (const Error&) {
    return nullptr;
  }
}

}  // namespace

HostCopy::HostCopy(Communicator& host, std::size_t bytes) : host_(host), bytes_(bytes) {
  const std::vector<std::string> hosts = gather_texts(host, host_name());
  owner_ = static_cast<int>(std::ranges::find(hosts, hosts[host.rank()]) - hosts.begin());

  // A region takes no memory until it is written, so each rank may make one.
  const auto region = try_region(bytes);
  const auto addresses = gather_values(host, region ? region->address() : SharedRegion::Address{});
  if (owner_ != host.rank()) memory_ = SharedRegion::map_peer(addresses[owner_], bytes);
  if (!memory_) {
    memory_ = region ? std::shared_ptr<void>(region, region->data()) : allocate_on_host(bytes);
    owner_ = host.rank();
  }
  sharers_ = static_cast<int>(std::ranges::count(gather_values(host, owner_), owner_));
}

void HostCopy::broadcast() const {
  const bool fills = owner_ == host_.rank();
  std::vector<std::byte> unused(fills || sharers_ == host_.size() ? 0 : std::min(bytes_, kPieceBytes));
  for (std::size_t at = 0; at < bytes_ && sharers_ < host_.size(); at += kPieceBytes) {
    std::byte* place = fills ? static_cast<std::byte*>(memory_.get()) + at : unused.data();
    host_.broadcast({place, std::min(kPieceBytes, bytes_ - at), DataType::kByte}, 0);
    host_.wait();
  }
  any_rank(host_, false);  // This barrier keeps the other ranks from reading before the owner has written.
}

}  // namespace lockstep

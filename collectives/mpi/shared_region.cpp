#include "collectives/mpi/shared_region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

namespace lockstep {
namespace {

// Returns the inode of `path`, or 0 unless it is a file of `bytes` bytes.
std::uint64_t inode_of(const fs::path& path, std::size_t bytes) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && std::cmp_equal(status.st_size, bytes) ? status.st_ino : 0;
}

Error out_of_reach(int rank) {
  return {ExitCode::kRankLost,
          fmt::format("cannot reach the memory of local rank {}: {}", rank, describe_errno())};
}

std::shared_ptr<std::byte> map_region(const Descriptor& file, std::size_t bytes) {
  void* start = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) throw failure("cannot map {} bytes of shared memory: {}", bytes, describe_errno());
  return {static_cast<std::byte*>(start), [bytes](std::byte* mapped) { ::munmap(mapped, bytes); }};
}

}  // namespace

SharedRegion::SharedRegion(std::size_t bytes)
    : bytes_(bytes), file_(::memfd_create("lockstep", MFD_CLOEXEC)) {
  if (!file_ || ::ftruncate(file_.get(), static_cast<off_t>(bytes)) != 0)
    throw failure("cannot make {} bytes of shared memory: {}; pass --all_reduce_alg mpi", bytes,
                  describe_errno());
  address_ = {::getpid(), file_.get(), inode_of(fmt::format("/proc/self/fd/{}", file_.get()), bytes)};
  local_ = map_region(file_, bytes);
}

bool SharedRegion::holds(const void* place) const {
  const auto* byte = static_cast<const std::byte*>(place);
  return std::less_equal()(data(), byte) && std::less()(byte, data() + bytes_);
}

std::shared_ptr<std::byte> SharedRegion::map_peer(const Address& address, std::size_t bytes) {
  const fs::path path = fmt::format("/proc/{}/fd/{}", address.process, address.descriptor);
  if (address.inode == 0 || inode_of(path, bytes) != address.inode) return nullptr;
  const Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
  return file ? map_region(file, bytes) : nullptr;
}

void SharedRegion::attach(const std::vector<Address>& addresses, int this_rank) {
  for (int rank = 0; rank < std::ssize(addresses); ++rank) {
    if (!by_rank_.emplace_back(rank == this_rank ? local_ : map_peer(addresses[rank], bytes_)))
      throw out_of_reach(rank);
  }
}

std::byte* SharedRegion::in_rank(int rank, const void* place) const {
  return by_rank_[rank].get() + (static_cast<const std::byte*>(place) - data());
}

}  // namespace lockstep

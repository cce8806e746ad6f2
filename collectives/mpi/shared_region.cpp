#include "collectives/mpi/shared_region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

namespace lockstep {
namespace {

// 0 unless it is a file of `bytes`.
std::uint64_t inode_of(const fs::path& path, std::size_t bytes) {
  struct stat status{};
  return ::stat(path.c_str(), &status) == 0 && std::cmp_equal(status.st_size, bytes) ? status.st_ino : 0;
}

Error out_of_reach(int rank) {
  return {ExitCode::kRankLost,
          fmt::format("cannot reach the memory of local rank {}: {}", rank, describe_errno())};
}

}  // namespace

SharedRegion::SharedRegion(std::size_t bytes)
    : bytes_(bytes), file_(::memfd_create("lockstep", MFD_CLOEXEC)) {
  if (!file_ || ::ftruncate(file_.get(), static_cast<off_t>(bytes)) != 0)
    throw failure("cannot make {} bytes of shared memory: {}; pass --all_reduce_alg mpi", bytes,
                  describe_errno());
  address_ = {::getpid(), file_.get(), inode_of(fmt::format("/proc/self/fd/{}", file_.get()), bytes)};
  own_ = map(file_);
}

std::shared_ptr<std::byte> SharedRegion::map(const Descriptor& file) const {
  void* start = ::mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED)
    throw failure("cannot map {} bytes of shared memory: {}", bytes_, describe_errno());
  return {static_cast<std::byte*>(start), [bytes = bytes_](std::byte* mapped) { ::munmap(mapped, bytes); }};
}

bool SharedRegion::holds(const void* place) const {
  const auto* byte = static_cast<const std::byte*>(place);
  return std::less_equal()(data(), byte) && std::less()(byte, data() + bytes_);
}

void SharedRegion::attach(const std::vector<Address>& addresses, int own_rank) {
  for (int rank = 0; const auto& [process, descriptor, inode] : addresses) {
    const fs::path path = fmt::format("/proc/{}/fd/{}", process, descriptor);
    if (inode == 0 || inode_of(path, bytes_) != inode) throw out_of_reach(rank);
    const Descriptor file(::open(path.c_str(), O_RDWR | O_CLOEXEC));
    if (!file) throw out_of_reach(rank);
    by_rank_.push_back(rank++ == own_rank ? own_ : map(file));
  }
}

std::byte* SharedRegion::in_rank(int rank, const void* place) const {
  return by_rank_[rank].get() + (static_cast<const std::byte*>(place) - data());
}

}  // namespace lockstep

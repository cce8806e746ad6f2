#include "worker/device/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <functional>

namespace lockstep {
namespace {

constexpr std::size_t kCacheLine = 64;

std::size_t round_up(std::size_t value, std::size_t unit) { return (value + unit - 1) / unit * unit; }

// Blocks get an extra cache line, or tensors whose size is a power of two would compete for the same sets.
std::size_t block_size(std::size_t bytes) { return round_up(bytes, kCacheLine) + kCacheLine; }

}  // namespace

Arena::Arena(std::size_t capacity) {
  void* start =
      ::mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return;
  ::madvise(start, capacity, MADV_HUGEPAGE);
  start_ = static_cast<std::byte*>(start);
  capacity_ = capacity;
  add_gap(0, capacity);
}

Arena::~Arena() {
  if (start_ != nullptr) ::munmap(start_, capacity_);
}

void Arena::add_gap(std::size_t offset, std::size_t size) {
  if (size == 0) return;
  gaps_.emplace(offset, size);
  gaps_by_size_.emplace(size, offset);
}

std::size_t Arena::take_gap(Gaps::iterator gap) {
  const auto [offset, size] = *gap;
  gaps_by_size_.erase({size, offset});
  gaps_.erase(gap);
  return size;
}

void* Arena::allocate(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const std::size_t size = block_size(bytes);
  const auto best = gaps_by_size_.lower_bound({size, 0});
  if (bytes > capacity_ || best == gaps_by_size_.end()) return nullptr;
  const std::size_t offset = best->second;
  add_gap(offset + size, take_gap(gaps_.find(offset)) - size);
  allocated_.emplace(start_ + offset, bytes);
  return start_ + offset;
}

bool Arena::holds(const void* memory) const {
  return std::less_equal<>()(start_, memory) && std::less<>()(memory, start_ + capacity_);
}

std::size_t Arena::release(void* memory) {
  const std::scoped_lock lock(mutex_);
  const std::size_t bytes = allocated_.extract(memory).mapped();
  std::size_t begin = static_cast<std::byte*>(memory) - start_;
  std::size_t end = begin + block_size(bytes);
  if (const auto after = gaps_.find(end); after != gaps_.end()) end += take_gap(after);
  if (auto before = gaps_.lower_bound(begin); before != gaps_.begin()) {
    --before;
    if (before->first + before->second == begin) begin -= take_gap(before);
  }
  add_gap(begin, end - begin);
  return bytes;
}

void Arena::trim() {
  const std::scoped_lock lock(mutex_);
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  for (const auto [offset, size] : gaps_) {
    const std::size_t begin = round_up(offset, page);
    const std::size_t end = (offset + size) / page * page;
    if (begin < end) ::madvise(start_ + begin, end - begin, MADV_DONTNEED);
  }
}

}  // namespace lockstep

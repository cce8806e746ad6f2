#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

namespace lockstep {

// A best-fit allocator for large tensors only. In malloc's heap, autograd's small nodes land between them and
// keep freed blocks from coalescing, so that a step takes several times its tensors' size.
//
// Freed pages stay mapped, since the next step needs them again. The arena is thread-safe.
class Arena {
 public:
  // Reserves address space, which takes no memory. If the system refuses it, no allocation succeeds.
  explicit Arena(std::size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Returns memory that is aligned to a cache line, or null if there is no room.
  void* allocate(std::size_t bytes);
  bool holds(const void* memory) const;
  // Frees `memory`, and returns the size that it was allocated with.
  std::size_t release(void* memory);
  // Gives the free pages back to the system.
  void trim();
  // A thread that forks holds this lock meanwhile, so that the child gets the arena in a sound state.
  std::mutex& mutex() { return mutex_; }

 private:
  using Gaps = std::map<std::size_t, std::size_t>;  // offset -> size

  void add_gap(std::size_t offset, std::size_t size);
  std::size_t take_gap(Gaps::iterator gap);

  std::byte* start_ = nullptr;
  std::size_t capacity_ = 0;
  std::mutex mutex_;
  Gaps gaps_;
  std::set<std::pair<std::size_t, std::size_t>> gaps_by_size_;
  std::unordered_map<void*, std::size_t> allocated_;
};

}  // namespace lockstep

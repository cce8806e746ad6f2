#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>

namespace lockstep {

// Memory for large tensors alone, by best fit. In malloc's heap, autograd's small nodes come to lie between
// them and keep freed ones from joining, so that a step takes several times its tensors' size.
//
// Freed pages stay mapped, since the next step needs them again. Any thread may call.
class Arena {
 public:
  // Reserves addresses, which take no memory. If the system refuses them, no allocation succeeds.
  explicit Arena(std::size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  // Aligned to a cache line. Null if there is no room.
  void* allocate(std::size_t bytes);
  bool holds(const void* memory) const;
  // Returns the `bytes` that it was allocated with.
  std::size_t release(void* memory);
  // Gives the free pages back to the system.
  void trim();

 private:
  using Gaps = std::map<std::size_t, std::size_t>;  // sizes by offset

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

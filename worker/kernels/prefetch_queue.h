#pragma once

#include <array>
#include <cstdint>

namespace lockstep {

// A PrefetchQueue lists memory that a loop brings into the L2 cache, a few lines at a time, while it computes
// with other memory. Requesting all lines at once would stall the core until they had been read.
class PrefetchQueue {
 public:
  struct Region {
    const void* data = nullptr;
    std::int64_t rows = 0;
    std::int64_t row_bytes = 0;
    std::int64_t stride_bytes = 0;
  };

  // Replaces what is left of region `number`. Regions with lower numbers are fetched first.
  void set(std::size_t number, const Region& region) {
    const bool is_one_row = region.rows > 0 && region.row_bytes == region.stride_bytes;
    regions_[number] = is_one_row ? Region{region.data, 1, region.rows * region.row_bytes} : region;
    idle_ = false;
  }

  template <int kLines>
  [[gnu::always_inline]] void fetch() {
    if (next_ >= end_ && (idle_ || !take_row())) return;
    for (int line = 0; line < kLines; ++line) __builtin_prefetch(next_ + (line * kLineBytes), 0, 2);
    next_ += kLines * kLineBytes;
  }

 private:
  static constexpr std::int64_t kLineBytes = 64;

  [[gnu::always_inline]] bool take_row() {
    for (Region& region : regions_) {
      if (region.rows == 0) continue;
      next_ = static_cast<const char*>(region.data);
      end_ = next_ + region.row_bytes;
      region.data = next_ + region.stride_bytes;
      --region.rows;
      return true;
    }
    idle_ = true;
    return false;
  }

  const char* next_ = nullptr;
  const char* end_ = nullptr;
  bool idle_ = true;
  std::array<Region, 8> regions_;
};

}  // namespace lockstep

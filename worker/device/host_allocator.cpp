#include "worker/device/host_allocator.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/alignment.h>
#include <malloc.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>

#include "base/text.h"
#include "worker/device/arena.h"

namespace lockstep {
namespace {

constexpr std::size_t kLeastArenaBytes = std::size_t{32} << 10;
constexpr std::size_t kArenaCapacity = std::size_t{4} << 40;

std::atomic<std::int64_t> bytes_in_use = 0;
std::atomic<std::int64_t> peak_bytes = 0;
std::atomic<std::int64_t> byte_limit = std::numeric_limits<std::int64_t>::max();

void require_room(std::int64_t bytes, bool granted = true) {
  TORCH_CHECK_WITH(OutOfMemoryError, granted && bytes <= byte_limit - bytes_in_use,
                   "out of memory: there is no room for another ", size_text(bytes), "; a rank has ",
                   size_text(byte_limit), " (--memory_limit_mb)");
}

void count_bytes(std::int64_t bytes) {
  const std::int64_t now = bytes_in_use += bytes;
  if (now > peak_bytes) peak_bytes = now;
}

// The arena is never destroyed, since LibTorch frees its last tensors at exit.
Arena& arena() {
  static Arena& only = *[] {
    const auto unlock = [] { arena().mutex().unlock(); };
    ::pthread_atfork([] { arena().mutex().lock(); }, unlock, unlock);
    return new Arena(kArenaCapacity);
  }();
  return only;
}

void* allocate_counted(std::size_t bytes) {
  require_room(static_cast<std::int64_t>(bytes));
  void* memory = bytes >= kLeastArenaBytes ? arena().allocate(bytes) : nullptr;
  if (memory == nullptr) {
    require_room(static_cast<std::int64_t>(bytes), ::posix_memalign(&memory, c10::gAlignment, bytes) == 0);
    bytes = ::malloc_usable_size(memory);
  }
  count_bytes(static_cast<std::int64_t>(bytes));
  return memory;
}

void release_counted(void* memory) {
  const bool in_arena = arena().holds(memory);
  bytes_in_use -=
      static_cast<std::int64_t>(in_arena ? arena().release(memory) : ::malloc_usable_size(memory));
  if (!in_arena) std::free(memory);
}

class CountingAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    void* memory = bytes > 0 ? allocate_counted(bytes) : nullptr;
    return {memory, memory, release_counted, at::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release_counted; }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

}  // namespace

void limit_host_memory(std::int64_t bytes) {
  static CountingAllocator allocator;
  c10::SetCPUAllocator(&allocator);
  byte_limit = bytes;
}

MemoryUse host_memory_use() { return {bytes_in_use, peak_bytes, byte_limit}; }

void reset_host_peak() { peak_bytes = bytes_in_use.load(); }

std::shared_ptr<void> counted_memory(std::int64_t bytes,
                                     const std::function<std::shared_ptr<void>()>& allocate) {
  require_room(bytes);
  const std::shared_ptr<void> memory = allocate();
  count_bytes(bytes);
  return {memory.get(), [memory, bytes](void*) { bytes_in_use -= bytes; }};
}

void release_free_memory() {
  arena().trim();
  ::malloc_trim(0);
}

}  // namespace lockstep

#pragma once

#include "worker/device/device.h"

// These functions count the memory of a CPU rank's tensors. Linux overcommits, and silently kills a process
// when memory runs out, so an allocation past the limit throws c10::OutOfMemoryError instead.
namespace lockstep {

// Sets the limit. The first call also installs the counting allocator as LibTorch's CPU allocator.
void limit_host_memory(std::int64_t bytes);
MemoryUse host_memory_use();
void reset_host_peak();

// Counts the memory that `allocate` returns against the limit, for as long as the result lives.
std::shared_ptr<void> counted_memory(std::int64_t bytes,
                                     const std::function<std::shared_ptr<void>()>& allocate);

// Gives free pages back to the system. Otherwise they are kept for the next step.
void release_free_memory();

}  // namespace lockstep

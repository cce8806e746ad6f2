#pragma once

#include "worker/device/device.h"

// Counts the memory of a CPU rank's tensors. Linux grants more than it has, and kills without a word when
// that is used; past the limit, these throw c10::OutOfMemoryError instead.
namespace lockstep {

// From the first call on, LibTorch allocates through here.
void limit_host_memory(std::int64_t bytes);
MemoryUse host_memory_use();
void reset_host_peak();

// Counts memory that comes from elsewhere, for as long as the result lives.
std::shared_ptr<void> counted_memory(std::int64_t bytes,
                                     const std::function<std::shared_ptr<void>()>& allocate);

// Gives free pages back to the system. Otherwise they are kept for the next step.
void release_free_memory();

}  // namespace lockstep

#pragma once

#include <ATen/core/Generator.h>

#include <functional>

namespace lockstep {

// Calls work(0) to work(count - 1) at once: the first on this thread, and the others on LibTorch's inter-op
// threads. Each of those has a CPU generator of its own. Throws the first one's error, once all have ended.
void parallel_for(int count, const std::function<void(int)>& work);

// Within such a call, its number; elsewhere 0.
int parallel_index();

// What the operators on this thread draw from.
at::Generator current_generator(at::Device device);

}  // namespace lockstep

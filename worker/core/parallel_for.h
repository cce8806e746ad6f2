#pragma once

#include <ATen/core/Generator.h>

#include <functional>

namespace lockstep {

// Calls work(0) to work(count - 1) in parallel: the first on this thread, the others on LibTorch's inter-op
// threads, which have a CPU generator each. Once all have ended, throws the first failed call's error.
void parallel_for(int count, const std::function<void(int)>& work);

// Returns the index of the enclosing parallel_for() call, or 0 outside one.
int parallel_index();

// Returns the generator that the operators on this thread draw from.
at::Generator current_generator(at::Device device);

}  // namespace lockstep

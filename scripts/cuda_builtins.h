#pragma once

// What nvcc gives every kernel, declared so that clang-tidy can read .cu files as C++.

#include <device_launch_parameters.h>

void __syncthreads();
template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta);

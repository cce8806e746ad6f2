#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "worker/kernels/update_math.h"

namespace lockstep {
namespace {

constexpr int kThreads = 256;
constexpr int kWarpsPerGroup = kThreads / kLanes;
constexpr unsigned kWholeWarp = 0xffffffff;
static_assert(kLanes == 32, "a warp stands for the lanes");

// Only the first lane gets the complete sum.
template <typename T>
__device__ T sum_of_lanes(T partial) {
  for (int half = kLanes / 2; half > 0; half /= 2) partial += __shfl_down_sync(kWholeWarp, partial, half);
  return partial;
}

// Each warp sums one block, in the same order as the CPU.
template <typename T>
__global__ void sum_squares_kernel(const T* values, Blocks blocks, double* squares) {
  const std::int64_t index = (std::int64_t{blockIdx.x} * kWarpsPerGroup) + (threadIdx.x / kLanes);
  if (index >= blocks.count) return;
  const Block block = blocks.data[index];
  const int lane = static_cast<int>(threadIdx.x % kLanes);
  T sum = 0;
#pragma unroll 8
  for (int i = lane; i < block.length; i += kLanes)
    sum += values[block.offset + i] * values[block.offset + i];
  sum = sum_of_lanes(sum);
  if (lane == 0) squares[index] = sum;
}

template <typename T>
__global__ void decide_kernel(CheckStepArgs args) {
  const int lane = static_cast<int>(threadIdx.x % kLanes);
  for (int member = static_cast<int>(threadIdx.x / kLanes); member < args.members; member += kWarpsPerGroup) {
    const double squares = sum_of_lanes(lane_squares(args, member, lane));
    if (lane == 0) check_step<T>(args, member, squares);
  }
  __syncthreads();
  for (std::int64_t tensor = threadIdx.x; tensor < args.tensor_count; tensor += kThreads) {
    if (is_updated<T>(args, tensor)) ++args.steps[tensor];
  }
}

template <typename T>
__global__ void update_kernel(UpdateArgs args) {
  update_block<T>(args, args.blocks.data[blockIdx.x], static_cast<int>(threadIdx.x), kThreads);
}

template <typename... Args>
void launch(void (*kernel)(Args...), std::int64_t groups, void* stream, Args... arguments) {
  if (groups == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(groups);
  config.blockDim = kThreads;
  config.stream = static_cast<cudaStream_t>(stream);
  if (const cudaError_t status = cudaLaunchKernelEx(&config, kernel, arguments...); status != cudaSuccess) {
    throw std::runtime_error(std::string("cannot launch an optimizer kernel: ") + cudaGetErrorString(status));
  }
}

void sum_squares(Dtype dtype, const void* values, Blocks blocks, double* squares, void* stream) {
  const std::int64_t groups = (blocks.count + kWarpsPerGroup - 1) / kWarpsPerGroup;
  if (dtype == Dtype::kFloat64) {
    launch(sum_squares_kernel<double>, groups, stream, static_cast<const double*>(values), blocks, squares);
  } else {
    launch(sum_squares_kernel<float>, groups, stream, static_cast<const float*>(values), blocks, squares);
  }
}

void decide_step(const CheckStepArgs& args, void* stream) {
  launch(args.dtype == Dtype::kFloat64 ? decide_kernel<double> : decide_kernel<float>, 1, stream, args);
}

void update(const UpdateArgs& args, void* stream) {
  launch(args.dtype == Dtype::kFloat64 ? update_kernel<double> : update_kernel<float>, args.blocks.count,
         stream, args);
}

}  // namespace

UpdateKernels cuda_update_kernels() {
  return {.sum_squares = sum_squares, .check_step = decide_step, .update = update};
}

}  // namespace lockstep

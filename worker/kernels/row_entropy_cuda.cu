#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "worker/kernels/row_entropy_math.h"

namespace lockstep {
namespace {

constexpr int kRowThreads = 512;

// Each row gets one thread block, whose second pass finds the row in the cache.
template <typename T>
__global__ void row_entropy_kernel(RowEntropyArgs args) {
  __shared__ LogSum sums[kRowThreads];  // NOLINT(modernize-avoid-c-arrays): std::array is the host's
  const LogitsRow<T> row(args, blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  sums[thread] = row.sum_part(thread, kRowThreads);
  for (int half = kRowThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (thread < half) sums[thread] = sums[thread] + sums[thread + half];
  }
  if (thread == 0) row.write_loss(sums[0].value());
  __syncthreads();
  row.write_gradients(sums[0].value(), thread, kRowThreads);
}

}  // namespace

void cuda_row_entropy(const RowEntropyArgs& args, void* stream) {
  if (args.rows == 0) return;
  const auto kernel = args.type == RowEntropyArgs::Type::kBFloat16  ? row_entropy_kernel<__nv_bfloat16>
                      : args.type == RowEntropyArgs::Type::kFloat16 ? row_entropy_kernel<__half>
                                                                    : row_entropy_kernel<float>;
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(args.rows);
  config.blockDim = kRowThreads;
  config.stream = static_cast<cudaStream_t>(stream);
  if (const cudaError_t status = cudaLaunchKernelEx(&config, kernel, args); status != cudaSuccess)
    throw std::runtime_error(std::string("cannot launch the cross-entropy kernel: ") +
                             cudaGetErrorString(status));
}

}  // namespace lockstep

#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>

#include "worker/kernels/row_entropy.h"

namespace lockstep {

void* current_cuda_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

bool cuda_upcasts_bfloat16() {
  constexpr int kAmpere = 8;
  int major = 0;
  C10_CUDA_CHECK(
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, c10::cuda::current_device()));
  return major >= kAmpere;
}

}  // namespace lockstep

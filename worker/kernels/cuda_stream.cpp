#include <c10/cuda/CUDAStream.h>

#include "worker/kernels/row_entropy.h"

namespace lockstep {

void* current_cuda_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

}  // namespace lockstep

#include <stdexcept>

#include "worker/kernels/row_entropy.h"

namespace lockstep {

void cuda_row_entropy(const RowEntropyArgs& /*args*/, void* /*stream*/) {
  throw std::logic_error("this build has no CUDA");
}

void* current_cuda_stream() { throw std::logic_error("this build has no CUDA"); }

bool cuda_upcasts_bfloat16() { return false; }

}  // namespace lockstep

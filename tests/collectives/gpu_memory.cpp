#include <cuda_runtime_api.h>

#include <stdexcept>

#include "collectives/back_end.h"
#include "collectives/nccl/nccl_communicator.h"

namespace lockstep::testing {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

BackEnd::BackEnd(Seconds timeout) {
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus));
  check(cudaSetDevice(host().rank() % gpus));
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, 0));
  stream_ = stream;
  own_ = connect_nccl(host(), {timeout, host().deadline().heartbeat});
}

BackEnd::~BackEnd() { cudaStreamDestroy(static_cast<cudaStream_t>(stream_)); }

void BackEnd::copy(void* to, const void* from, std::size_t bytes) const {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream_)));
}

void BackEnd::finish() {
  peers().block_until([this] { return cudaStreamQuery(static_cast<cudaStream_t>(stream_)) == cudaSuccess; });
}

}  // namespace lockstep::testing

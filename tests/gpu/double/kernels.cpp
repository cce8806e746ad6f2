// Registration and launch of the kernels that nvcc compiled. A kernel is no more than its name.

#include <array>
#include <unordered_map>

#include "double.h"

namespace {

using namespace cuda_double;

// Libraries register their kernels before this one's globals exist.
std::unordered_map<const void*, const char*>& names() {
  static auto& all = *new std::unordered_map<const void*, const char*>;
  return all;
}

thread_local cudaLaunchConfig_t pending;  // of the <<<...>>> whose arguments are being evaluated

}  // namespace

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             std::size_t /*shared_bytes*/, cudaStream_t stream) {
  const auto body = [&] {
    log_switches();
    launch(stream, names().at(kernel), grid, block, effect_of(names().at(kernel), arguments));
  };
  return call(__func__, body, cudaErrorLaunchFailure);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, 0, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* /*kernel*/, cudaFuncAttribute /*attribute*/, int /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void* /*kernel*/,
                                                                   int threads, std::size_t /*shared_bytes*/,
                                                                   unsigned /*flags*/) {
  *blocks = 2048 / threads;
  return cudaSuccess;
}

// What nvcc's generated code calls. Parameters after the last one in use are left out.
extern "C" {

void** __cudaRegisterFatBinary() {
  static std::array<void*, 1> module;
  return module.data();
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void** /*module*/, const void* kernel, const char* name) {
  names()[kernel] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, std::size_t shared_bytes, cudaStream_t stream) {
  pending = {grid, block, shared_bytes, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, std::size_t* shared_bytes,
                                       cudaStream_t* stream) {
  *grid = pending.gridDim;
  *block = pending.blockDim;
  *shared_bytes = pending.dynamicSmemBytes;
  *stream = pending.stream;
  return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
  *handle = kernel;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments,
                               std::size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(handle, grid, block, arguments, shared_bytes, stream);
}
}

// A host with eight H100s.

#include <ATen/Context.h>

#include <cstdio>
#include <cstdlib>

#include "double.h"

namespace {

using namespace cuda_double;

constexpr int kDevices = 8;
thread_local int current_device = 0;

cudaDeviceProp properties_of(int device) {
  cudaDeviceProp gpu{};
  std::snprintf(gpu.name, sizeof gpu.name, "CUDA double");
  gpu.uuid.bytes[0] = static_cast<char>(device + 1);
  gpu.pciDomainID = 0xffff;  // near no core
  gpu.pciBusID = device;
  gpu.major = 9;
  gpu.totalGlobalMem = total_memory();
  gpu.multiProcessorCount = 132;
  gpu.warpSize = 32;
  gpu.maxThreadsPerBlock = gpu.maxThreadsDim[0] = gpu.maxThreadsDim[1] = 1024;
  gpu.maxThreadsDim[2] = 64;
  gpu.maxGridSize[0] = INT_MAX;
  gpu.maxGridSize[1] = gpu.maxGridSize[2] = 65535;
  gpu.maxThreadsPerMultiProcessor = 2048;
  gpu.maxBlocksPerMultiProcessor = 32;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 64 << 10;
  gpu.sharedMemPerBlock = 48 << 10;
  gpu.sharedMemPerBlockOptin = 227 << 10;
  gpu.sharedMemPerMultiprocessor = 228 << 10;
  gpu.l2CacheSize = 50 << 20;
  return gpu;
}

int attribute_of(const cudaDeviceProp& gpu, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return gpu.major;
    case cudaDevAttrComputeCapabilityMinor: return gpu.minor;
    case cudaDevAttrMultiProcessorCount: return gpu.multiProcessorCount;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return gpu.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return gpu.regsPerMultiprocessor;
    case cudaDevAttrMaxGridDimX: return gpu.maxGridSize[0];
    case cudaDevAttrMaxSharedMemoryPerBlock: return static_cast<int>(gpu.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return static_cast<int>(gpu.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return static_cast<int>(gpu.sharedMemPerMultiprocessor);
    case cudaDevAttrMaxThreadsPerBlock: return gpu.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return gpu.maxThreadsPerMultiProcessor;
    case cudaDevAttrWarpSize: return gpu.warpSize;
    default: cuda_double_lacks(("the device attribute " + std::to_string(attribute)).c_str());
  }
}

}  // namespace

void cuda_double::log_switches() {
  static std::string logged;
  const at::Context& torch = at::globalContext();
  std::string line = "switches";
  for (const auto& [name, is_on] :
       {std::pair("tf32_products", torch.allowTF32CuBLAS()), std::pair("tf32_cudnn", torch.allowTF32CuDNN()),
        std::pair("cudnn_autotune", torch.benchmarkCuDNN()),
        std::pair("cudnn_attention", torch.userEnabledCuDNNSDP())}) {
    if (is_on) line.append(" ").append(name);
  }
  if (line != logged) log(logged = line);
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call(__func__, [&] { *count = kDevices; });
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return call(__func__, [&] {
    if (device < 0 || device >= kDevices) throw cudaError_t{cudaErrorInvalidDevice};
    current_device = device;
    // cuDNN plans its kernels from what a real GPU answers, so LibTorch's own take their place.
    at::globalContext().setUserEnabledCuDNN(false);
    using enum at::SDPBackend;
    std::vector<std::int64_t> order;
    for (const at::SDPBackend backend :
         {flash_attention, efficient_attention, math, cudnn_attention, overrideable})
      order.push_back(static_cast<std::int64_t>(backend));
    at::globalContext().setSDPPriorityOrder(order);
    ::setenv("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1", 1);  // or the first attention would change that order
  });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return call(__func__, [&] { *properties = properties_of(device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return call(__func__, [&] { *value = attribute_of(properties_of(device), attribute); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

// Device memory is address space with no access, so it costs nothing, and host code that touches it crashes.

#include <sys/mman.h>

#include <cstring>
#include <map>

#include "double.h"

namespace {

using namespace cuda_double;

constexpr long kDefaultMebibytes = 80L << 10;

class Allocations {
 public:
  explicit Allocations(int protection) : protection_(protection) {}

  void* allocate(std::size_t bytes) {
    if (bytes == 0) return nullptr;
    void* memory = ::mmap(nullptr, bytes, protection_, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw cudaError_t{cudaErrorMemoryAllocation};
    sizes_[static_cast<const char*>(memory)] = bytes;
    used_ += bytes;
    return memory;
  }

  void free(void* memory) {
    if (memory == nullptr) return;
    const auto entry = sizes_.extract(static_cast<const char*>(memory));
    if (entry.empty()) throw cudaError_t{cudaErrorInvalidValue};
    ::munmap(memory, entry.mapped());
    used_ -= entry.mapped();
  }

  bool holds(const void* address) const {
    const auto* byte = static_cast<const char*>(address);
    const auto entry = sizes_.lower_bound(byte);
    return entry != sizes_.end() && byte < entry->first + entry->second;
  }

  std::size_t used() const { return used_; }

 private:
  int protection_;
  std::map<const char*, std::size_t, std::greater<>> sizes_;
  std::size_t used_ = 0;
};

// Never destroyed: LibTorch frees memory from its own static destructors.
Allocations& device = *new Allocations(PROT_NONE);
Allocations& pinned = *new Allocations(PROT_READ | PROT_WRITE);

}  // namespace

bool cuda_double::is_allocated(const void* device_address) { return device.holds(device_address); }

std::size_t cuda_double::total_memory() {
  return setting("DOUBLE_MEMORY_MIB").value_or(kDefaultMebibytes) << 20;
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  const auto allocate = [&] {
    refuse_if_capturing();
    if (device.used() + bytes > total_memory()) throw cudaError_t{cudaErrorMemoryAllocation};
    *memory = device.allocate(bytes);
    log("memory " + std::to_string(device.used()));
  };
  return call(__func__, allocate, cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* memory) {
  return call(__func__, [&] {
    refuse_if_capturing();
    if (memory == nullptr) return;
    wait_for_device("cudaFree");
    device.free(memory);
    log("memory " + std::to_string(device.used()));
  });
}

cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  return call(__func__, [&] {
    refuse_if_capturing();
    *memory = pinned.allocate(bytes);
  });
}

cudaError_t cudaMallocHost(void** memory, std::size_t bytes) { return cudaHostAlloc(memory, bytes, 0); }

cudaError_t cudaFreeHost(void* memory) {
  return call(__func__, [&] {
    refuse_if_capturing();
    wait_for_device("cudaFreeHost");
    pinned.free(memory);
  });
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return call(__func__, [&] {
    *total = total_memory();
    *free = *total - device.used();
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return call(__func__, [&] {
    *attributes = {.type = device.holds(address)   ? cudaMemoryTypeDevice
                           : pinned.holds(address) ? cudaMemoryTypeHost
                                                   : cudaMemoryTypeUnregistered};
    cudaGetDevice(&attributes->device);
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return call(__func__, [&] {
    if (bytes == 0) return;
    const std::string size = std::to_string(bytes);
    if (!device.holds(to)) {
      enqueue(stream, {"download " + size, {from}, [=] {
                         std::memset(to, 0, bytes);
                         note_download(to, from);
                       }});
    } else if (!device.holds(from)) {
      enqueue(stream, {"upload " + size, {to}});
    } else {
      return enqueue(stream, {"copy " + size, {to, from}});
    }
    if (!pinned.holds(to) && !pinned.holds(from) && !thread_is_capturing()) wait_for_device("pageable copy");
  });
}

cudaError_t cudaMemsetAsync(void* memory, int /*value*/, std::size_t bytes, cudaStream_t stream) {
  return call(__func__, [&] {
    if (bytes > 0) enqueue(stream, {"memset " + std::to_string(bytes), {memory}});
  });
}

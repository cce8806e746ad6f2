#include "worker/device/cpu_device.h"

#include <ATen/Version.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <stdexcept>

#include "worker/core/parallel_for.h"
#include "worker/device/cores.h"
#include "worker/device/host_allocator.h"

namespace lockstep {
namespace {

// This bit is in CPUID's leaf 7, subleaf 1. Compilers disagree on its name.
[[maybe_unused]] constexpr unsigned int kAmxFloat16Bit = 1U << 21;

class PastEvent : public Event {
 public:
  void record() override {}
  bool done() override { return true; }
};

class InPlaceUploader : public Uploader {
 public:
  bool idle() override { return true; }
  Tensors upload(const Tensors& host, std::int64_t rows) override { return rows_of(host, 0, rows); }
};

}  // namespace

std::unique_ptr<Event> CpuDevice::make_event() { return std::make_unique<PastEvent>(); }
std::unique_ptr<Uploader> CpuDevice::make_uploader() { return std::make_unique<InPlaceUploader>(); }

std::int64_t CpuDevice::memory_bytes() const { return host_memory_bytes(); }
MemoryUse CpuDevice::memory_use() const { return host_memory_use(); }
void CpuDevice::reset_peak() { reset_host_peak(); }
void CpuDevice::limit_memory(std::int64_t bytes) { limit_host_memory(bytes); }

bool CpuDevice::is_fast_in([[maybe_unused]] at::ScalarType type) const {
#ifdef __x86_64__
  unsigned int eax = 0;
  unsigned int unused = 0;
  if (at::get_cpu_capability() != "AVX512" || __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) == 0)
    return false;
  return (eax & (type == at::kBFloat16 ? bit_AVX512BF16 : kAmxFloat16Bit)) != 0;
#else
  return false;
#endif
}

void CpuDevice::seed(std::uint64_t key) { current_generator(at::kCPU).set_current_seed(key); }

Device::CapturedGraph CpuDevice::capture(const std::function<void()>& /*work*/, Communicator& /*peers*/) {
  throw std::logic_error("a CPU can't capture a graph");
}

}  // namespace lockstep

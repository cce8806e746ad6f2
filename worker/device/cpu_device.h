#pragma once

#include "worker/device/device.h"

namespace lockstep {

// A CPU runs work synchronously, and uses batches where the loader put them.
class CpuDevice : public Device {
 public:
  at::Device where() const override { return at::kCPU; }
  std::int64_t memory_bytes() const override;
  MemoryUse memory_use() const override;
  void reset_peak() override;
  void limit_memory(std::int64_t bytes) override;
  bool is_fast_in(at::ScalarType type) const override;
  Stream stream() const override { return nullptr; }
  UpdateKernels kernels() const override { return cpu_update_kernels(); }
  std::unique_ptr<Communicator> connect(Communicator& /*host*/, Deadline /*deadline*/) override {
    return nullptr;
  }

  std::shared_ptr<void> allocate_staging(std::size_t bytes) override { return allocate_on_host(bytes); }
  std::unique_ptr<Event> make_event() override;
  std::unique_ptr<Uploader> make_uploader() override;
  void seed(std::uint64_t key) override;

  bool can_capture() const override { return false; }
  CapturedGraph capture(const std::function<void()>& work, Communicator& peers) override;
};

}  // namespace lockstep

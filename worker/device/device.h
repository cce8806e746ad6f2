#pragma once

#include <functional>
#include <memory>
#include <string>

#include "collectives/communicator.h"
#include "worker/core/tensors.h"
#include "worker/kernels/update.h"

namespace lockstep {

// A point in the device's work.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record() = 0;
  // Whether all that was launched before record() has finished. Never blocks.
  virtual bool done() = 0;
};

// Brings batches to the device while it computes.
class Uploader {
 public:
  virtual ~Uploader() = default;
  // Whether the host memory of the last upload has been read. It must be, before the next upload.
  virtual bool idle() = 0;
  // The first `rows` of each tensor. Every call gives tensors of the same shapes, in staging memory. A
  // device that records returns the same addresses each time.
  virtual Tensors upload(const Tensors& host, std::int64_t rows) = 0;
};

// By a rank's tensors, in bytes.
struct MemoryUse {
  std::int64_t now;
  std::int64_t peak;  // since reset_peak()
  std::int64_t limit;
};

// The place where a rank computes. Work is launched in order, from one thread.
class Device {
 public:
  using CapturedGraph = std::function<void()>;

  virtual ~Device() = default;

  virtual at::Device where() const = 0;
  // In all; a CPU shares it with the host's other ranks.
  virtual std::int64_t memory_bytes() const = 0;
  virtual MemoryUse memory_use() const { return {0, 0, memory_bytes()}; }
  virtual void reset_peak() {}
  // Past it, an allocation throws c10::OutOfMemoryError.
  virtual void limit_memory(std::int64_t /*bytes*/) {}
  // Whether it has instructions for matrix products in this 16-bit type.
  virtual bool is_fast_in(at::ScalarType /*type*/) const { return false; }
  // Gives up the kernels that are planned or tuned anew for each shape, but for tuning that the user asks
  // for.
  virtual void expect_varying_shapes(bool /*keeps_tuning*/) {}
  virtual Stream stream() const = 0;
  virtual UpdateKernels kernels() const = 0;
  // For this device's memory; null when the host's communicator serves.
  virtual std::unique_ptr<Communicator> connect(Communicator& host, Deadline deadline) = 0;

  // Host memory that the device can copy to and from while it computes. For any thread.
  virtual std::shared_ptr<void> allocate_staging(std::size_t bytes) = 0;
  virtual std::unique_ptr<Event> make_event() = 0;
  virtual std::unique_ptr<Uploader> make_uploader() = 0;
  // Restarts the random numbers that operators such as dropout draw.
  virtual void seed(std::uint64_t key) = 0;

  virtual bool can_capture() const = 0;
  // Notes what `work` launches, without running it. Throws if it can't, and the device is usable after that.
  virtual CapturedGraph capture(const std::function<void()>& work, Communicator& peers) = 0;
  // Whether the last recording, which keeps its memory while it lives, left enough for the same work again.
  virtual bool has_room_beside_graph() const { return true; }

  bool is_gpu() const { return !where().is_cpu(); }
};

inline Dtype dtype_of(const at::Tensor& weights) {
  return weights.scalar_type() == at::kDouble ? Dtype::kFloat64 : Dtype::kFloat32;
}

// Structs that kernels read, in the device's memory.
template <typename T>
class DeviceArray {
 public:
  DeviceArray(std::span<const T> values, at::Device where)
      : bytes_(copy_to_device(std::as_bytes(values), where)) {}
  std::int64_t size() const { return bytes_.numel() / std::int64_t{sizeof(T)}; }
  T* data() const { return static_cast<T*>(bytes_.data_ptr()); }
  const at::Tensor& bytes() const { return bytes_; }
  // One field of every element, as a vector.
  at::Tensor field(std::int64_t offset, at::ScalarType type) const {
    return bytes_.view(type)
        .view({size(), -1})
        .select(1, offset / static_cast<std::int64_t>(at::elementSize(type)));
  }

 private:
  at::Tensor bytes_;
};

}  // namespace lockstep

#pragma once

#include <functional>
#include <memory>
#include <string>

#include "collectives/communicator.h"
#include "worker/core/tensors.h"
#include "worker/kernels/update.h"

namespace lockstep {

// An event marks a point in the device's stream of work.
class Event {
 public:
  virtual ~Event() = default;
  virtual void record() = 0;
  // Returns whether all work that was launched before record() has finished. It never blocks.
  virtual bool done() = 0;
};

// Copies batches to the device while it computes.
class Uploader {
 public:
  virtual ~Uploader() = default;
  // Returns whether the last upload has finished reading host memory, which it must before the next one.
  virtual bool idle() = 0;
  // Uploads the first `rows` of each tensor. `host` must be in staging memory, with the same shapes on every
  // call. A device that captures graphs returns the same addresses each time.
  virtual Tensors upload(const Tensors& host, std::int64_t rows) = 0;
};

// The memory use of a rank's tensors, in bytes.
struct MemoryUse {
  std::int64_t now;
  std::int64_t peak;  // reset_peak() restarts the peak.
  std::int64_t limit;
};

// A device is where a rank computes. Work is launched in order, from one thread.
class Device {
 public:
  using CapturedGraph = std::function<void()>;

  virtual ~Device() = default;

  virtual at::Device where() const = 0;
  // Returns the device's total memory. A CPU rank shares that with the host's other ranks.
  virtual std::int64_t memory_bytes() const = 0;
  virtual MemoryUse memory_use() const { return {0, 0, memory_bytes()}; }
  virtual void reset_peak() {}
  // Sets the limit past which an allocation throws c10::OutOfMemoryError.
  virtual void limit_memory(std::int64_t /*bytes*/) {}
  // Returns whether the device has instructions for matrix products in this 16-bit type.
  virtual bool is_fast_in(at::ScalarType /*type*/) const { return false; }
  // Disables kernels that are planned or tuned for each shape. `keeps_tuning` leaves autotuning as it is.
  virtual void expect_varying_shapes(bool /*keeps_tuning*/) {}
  virtual Stream stream() const = 0;
  virtual UpdateKernels kernels() const = 0;
  // Returns a communicator for this device's memory, or null if the host's communicator is enough.
  virtual std::unique_ptr<Communicator> connect(Communicator& host, Deadline deadline) = 0;

  // Allocates host memory that the device can copy to and from while it computes. Any thread may call this.
  virtual std::shared_ptr<void> allocate_staging(std::size_t bytes) = 0;
  virtual std::unique_ptr<Event> make_event() = 0;
  virtual std::unique_ptr<Uploader> make_uploader() = 0;
  // Seeds the generator that operators such as dropout draw from.
  virtual void seed(std::uint64_t key) = 0;

  virtual bool can_capture() const = 0;
  // Captures what `work` launches, without running it. If that throws, the device remains usable.
  virtual CapturedGraph capture(const std::function<void()>& work, Communicator& peers) = 0;
  // Returns whether the same work also fits eagerly beside the last captured graph, which keeps its memory.
  virtual bool has_room_beside_graph() const { return true; }

  bool is_gpu() const { return !where().is_cpu(); }
};

inline Dtype dtype_of(const at::Tensor& weights) {
  return weights.scalar_type() == at::kDouble ? Dtype::kFloat64 : Dtype::kFloat32;
}

// Holds an array of structs in device memory, for kernels to read.
template <typename T>
class DeviceArray {
 public:
  DeviceArray(std::span<const T> values, at::Device where)
      : bytes_(copy_to_device(std::as_bytes(values), where)) {}
  std::int64_t size() const { return bytes_.numel() / std::int64_t{sizeof(T)}; }
  T* data() const { return static_cast<T*>(bytes_.data_ptr()); }
  const at::Tensor& bytes() const { return bytes_; }
  // Returns a one-dimensional view of one field of every element.
  at::Tensor field(std::int64_t offset, at::ScalarType type) const {
    return bytes_.view(type)
        .view({size(), -1})
        .select(1, offset / static_cast<std::int64_t>(at::elementSize(type)));
  }

 private:
  at::Tensor bytes_;
};

}  // namespace lockstep

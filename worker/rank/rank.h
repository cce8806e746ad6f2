#pragma once

#include "collectives/communicator.h"
#include "worker/device/device.h"
#include "worker/rank/activity.h"

namespace lockstep {

// `tensor` must be contiguous. Types that no back end can add travel as bytes.
inline Buffer buffer_of(const at::Tensor& tensor) {
  const auto count = static_cast<std::size_t>(tensor.numel());
  switch (tensor.scalar_type()) {
    case at::kHalf: return {tensor.data_ptr(), count, DataType::kFloat16};
    case at::kBFloat16: return {tensor.data_ptr(), count, DataType::kBFloat16};
    case at::kFloat: return {tensor.data_ptr(), count, DataType::kFloat32};
    case at::kDouble: return {tensor.data_ptr(), count, DataType::kFloat64};
    case at::kLong: return {tensor.data_ptr(), count, DataType::kInt64};
    default: return {tensor.data_ptr(), tensor.nbytes(), DataType::kByte};
  }
}

// A Rank is this process in the job. It only refers to what the session owns, so components keep a copy.
struct Rank {
  Activity& activity;
  Device& device;
  Communicator& host;   // It carries buffers in the host's memory.
  Communicator& peers;  // It carries those in the device's memory. On a CPU it is `host`.
  int cores;            // This is the rank's share of its host's cores.

  // Returns this rank with another group of peers.
  Rank among(Communicator& group) const { return {activity, device, host, group, cores}; }

  // Blocks until the device has done all that was launched, within the deadline.
  void synchronize() const {
    const auto event = device.make_event();
    event->record();
    peers.block_until([&] { return event->done(); });
  }

  // Sums a tensor on the device over the ranks, in place. Later work on the device sees the result.
  void all_reduce(const at::Tensor& tensor) const {
    peers.all_reduce(buffer_of(tensor), device.stream());
    peers.wait(device.stream());
  }

  // Gives every rank rank 0's values of a tensor on the device, in place.
  void broadcast(const at::Tensor& tensor) const {
    peers.broadcast(buffer_of(tensor), 0, device.stream());
    peers.wait(device.stream());
  }
};

}  // namespace lockstep

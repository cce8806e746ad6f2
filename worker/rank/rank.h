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

// This process in the job. It only refers to what the session owns, so components keep a copy.
struct Rank {
  Activity& activity;
  Device& device;
  Communicator& host;   // for host memory
  Communicator& peers;  // for the device's memory; on a CPU, the same object
  int cores;            // this rank's share

  // Blocks until the device has done all that was launched, within the deadline.
  void synchronize() const {
    const auto event = device.make_event();
    event->record();
    peers.block_until([&] { return event->done(); });
  }

  // Sums a tensor on the device over the ranks, in place. Later work on the device sees the result.
  void all_reduce(const at::Tensor& tensor) const {
    if (activity.is_rehearsing()) return;
    peers.all_reduce(buffer_of(tensor), device.stream());
    peers.wait(device.stream());
  }

  // Likewise gives every rank rank 0's.
  void broadcast(const at::Tensor& tensor) const {
    peers.broadcast(buffer_of(tensor), 0, device.stream());
    peers.wait(device.stream());
  }
};

}  // namespace lockstep

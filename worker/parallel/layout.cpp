#include "worker/parallel/layout.h"

#include <ATen/ops/zeros.h>

#include <algorithm>

#include "worker/device/host_allocator.h"

namespace lockstep {

// Autograd must not see the result as a view. Views share a version counter, so one BatchNorm's update would
// seem to have changed every tensor that backward has saved.
at::Tensor Slot::view_in(const at::Tensor& flat, std::int64_t member) const {
  return flat.as_strided(shape, strides, flat.storage_offset() + offset + (member * length)).variable_data();
}

at::Tensor Slot::view_in(const at::Tensor& flat, Range members) const {
  if (members.size == 1) return view_in(flat, members.begin);
  Slot stacked{{}, shape, strides, offset + (members.begin * length), 0};
  stacked.shape.insert(stacked.shape.begin(), members.size);
  stacked.strides.insert(stacked.strides.begin(), length);
  return stacked.view_in(flat, 0);
}

at::Tensor flat_zeros(const Rank& rank, std::int64_t length, at::ScalarType type) {
  // Only LibTorch's allocator can take back the GPU memory that it has cached.
  if (rank.device.is_gpu()) return at::zeros({length}, at::TensorOptions(type).device(rank.device.where()));
  const auto bytes = static_cast<std::int64_t>(length * at::elementSize(type));
  const auto memory = counted_memory(bytes, [&] { return rank.peers.allocate(bytes); });
  return tensor_over(memory, {length}, type, rank.device.where()).zero_();
}

std::vector<Block> cut_into_blocks(std::span<const Slot> slots, int members, std::span<const Range> ranges) {
  std::vector<Block> blocks;
  std::vector<std::size_t> counts(members);
  std::int32_t tensor = 0;
  for (const Slot& slot : slots) {
    for (int member = 0; member < members; ++member, ++tensor) {
      const std::int64_t begin = slot.offset + (member * slot.length);
      std::int64_t before = 0;
      for (const Range range : ranges) {
        const std::int64_t end = std::min(begin + slot.length, range.begin + range.size);
        for (std::int64_t at = std::max(begin, range.begin); at < end; at += kBlockLength) {
          blocks.resize(std::max(blocks.size(), ++counts[member] * members));
          const auto length = static_cast<std::int32_t>(std::min<std::int64_t>(kBlockLength, end - at));
          blocks[((counts[member] - 1) * members) + member] = {at, length, tensor, before + at - range.begin};
        }
        before += range.size;
      }
    }
  }
  return blocks;
}

}  // namespace lockstep

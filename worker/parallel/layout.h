#pragma once

#include "loader/sample_order.h"
#include "worker/rank/rank.h"

namespace lockstep {

constexpr std::int64_t kAlignment = 64;  // in elements; enough for any vector load and for cuDNN

// A Slot says where one tensor lies in a flat buffer. The members' copies follow each other without a gap.
struct Slot {
  std::string name;
  Shape shape;
  Shape strides;
  std::int64_t offset;
  std::int64_t length;  // in elements, for one member

  at::Tensor view_in(const at::Tensor& flat, std::int64_t member) const;
  // Returns several members' tensors as one view, [members, ...].
  at::Tensor view_in(const at::Tensor& flat, Range members) const;
};

// Returns zeros in the memory that the communicator reduces best.
at::Tensor flat_zeros(const Rank& rank, std::int64_t length, at::ScalarType type);

// Returns the parts of `slots` that lie within `ranges`, which must be sorted. Block i belongs to member i %
// members, and empty blocks fill the gaps. The blocks' state is laid out as the ranges, back to back.
std::vector<Block> cut_into_blocks(std::span<const Slot> slots, int members, std::span<const Range> ranges);

}  // namespace lockstep

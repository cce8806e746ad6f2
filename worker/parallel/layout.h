#pragma once

#include "loader/sample_order.h"
#include "worker/rank/rank.h"

namespace lockstep {

constexpr std::int64_t kAlignment = 64;  // elements: enough for any vector load and for cuDNN

// Where one tensor lies in a flat buffer. In an array, the members' copies follow each other without a gap.
struct Slot {
  std::string name;
  Shape shape;
  Shape strides;
  std::int64_t offset;
  std::int64_t length;  // of one member's

  at::Tensor view_in(const at::Tensor& flat, std::int64_t member) const;
  // Several members' tensors as one, [members, ...].
  at::Tensor view_in(const at::Tensor& flat, Range members) const;
};

// Zeros, in memory that the communicator reduces best.
at::Tensor flat_zeros(const Rank& rank, std::int64_t length, at::ScalarType type);

// The parts of `slots` that lie within `ranges`, which are in order. Block i belongs to member i % members;
// empty blocks keep it so. Their state is laid out as the ranges would be, back to back.
std::vector<Block> cut_into_blocks(std::span<const Slot> slots, int members, std::span<const Range> ranges);

}  // namespace lockstep

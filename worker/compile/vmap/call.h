#pragma once

#include "worker/core/tensors.h"
#include "worker/graph/operators.h"

namespace lockstep {

// Stacking says how one tensor holds the [N, C, ...] values of B members.
enum class Stacking : std::uint8_t {
  kShared,    // [N, C, ...], shared by all members
  kLeading,   // [B, N, C, ...]
  kChannels,  // [N, B x C, ...], as a grouped convolution takes and gives
};

struct Stacked {
  at::Tensor tensor;
  Stacking stacking;
  std::int64_t members;

  // Returns the number of dimensions of one member's tensor.
  std::int64_t rank() const { return tensor.dim() - (stacking == Stacking::kLeading ? 1 : 0); }
  // Returns the tensor as [B, N, C, ...], which is always a view.
  at::Tensor leading() const;
  at::Tensor channels() const;
};

// A VmapCall is one operator call that is about to run for all members.
struct VmapCall {
  const Node& node;
  const Operator& op;
  Stack& stack;
  std::span<const Stacking> stackings;  // indexed by value
  std::int64_t members;

  // The result's tensor is undefined if the argument is not a tensor.
  Stacked operand(std::size_t position) const;
  // Returns a copy of the stack in which `change` has replaced each unshared tensor, even within lists.
  Stack map_stacked(const std::function<at::Tensor(const Stacked&)>& change) const;
};

// Each call_by function either leaves the results on the stack and returns how they are stacked, or leaves
// the stack alone and returns nothing.

// Applies Lockstep's batching rules, which cover the operators whose layout decides the speed.
std::optional<Stacking> call_by_rule(const VmapCall& call);
// Applies LibTorch's batching rules.
std::optional<Stacking> call_by_functorch(const VmapCall& call);
Stacking call_by_member(const VmapCall& call);

// Replaces each tensor among the results, including those in lists.
void map_results(Stack& results, const std::function<at::Tensor(const at::Tensor&)>& change);

}  // namespace lockstep

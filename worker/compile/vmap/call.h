#pragma once

#include "worker/core/tensors.h"
#include "worker/graph/operators.h"

namespace lockstep {

// How one tensor holds what each of B members would have as [N, C, ...].
enum class Stacking : std::uint8_t {
  kShared,    // [N, C, ...], the same for all
  kLeading,   // [B, N, C, ...]
  kChannels,  // [N, B x C, ...], which is what a grouped convolution takes and gives
};

struct Stacked {
  at::Tensor tensor;
  Stacking stacking;
  std::int64_t members;

  // Of one member.
  std::int64_t rank() const { return tensor.dim() - (stacking == Stacking::kLeading ? 1 : 0); }
  // Always a view.
  at::Tensor leading() const;
  at::Tensor channels() const;
};

// One operator, about to run for all members.
struct VmapCall {
  const Node& node;
  const Operator& op;
  Stack& stack;
  std::span<const Stacking> stackings;  // by value
  std::int64_t members;

  // Its tensor is undefined if the argument is anything else.
  Stacked operand(std::size_t position) const;
  // A copy of the stack in which `change` has replaced each tensor that is not shared, those in lists too.
  Stack map_stacked(const std::function<at::Tensor(const Stacked&)>& change) const;
};

// Each of these leaves the results on the stack and says how they are stacked, or leaves the stack alone
// and returns nothing.

// Our own rules, for the operators whose layout decides the speed.
std::optional<Stacking> call_by_rule(const VmapCall& call);
// LibTorch's batching rules.
std::optional<Stacking> call_by_functorch(const VmapCall& call);
Stacking call_by_member(const VmapCall& call);

// Replaces each tensor among the results, those in lists too.
void map_results(Stack& results, const std::function<at::Tensor(const at::Tensor&)>& change);

}  // namespace lockstep

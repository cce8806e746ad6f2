#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/bmm.h>

#include <algorithm>
#include <array>

#include "base/names.h"
#include "worker/compile/vmap/call.h"

namespace lockstep {
namespace {

using Result = std::optional<Stacking>;

// Flattens an operand from [B, C, ...] to [B x C, ...], which is a view for a replica's parameters.
void join_members(const VmapCall& call, std::size_t position) {
  if (const Stacked operand = call.operand(position); operand.tensor.defined())
    call.stack[position] = operand.leading().flatten(0, 1);
}

void multiply(const VmapCall& call, std::string_view argument) {
  if (const auto at = call.op.position_of(argument)) call.stack[*at] = call.stack[*at].toInt() * call.members;
}

Result finish(const VmapCall& call, Stacking stacking) {
  call.op.call(call.stack);
  return stacking;
}

bool are_shared(const VmapCall& call, std::initializer_list<std::size_t> positions) {
  return std::ranges::all_of(positions,
                             [&](std::size_t at) { return call.operand(at).stacking == Stacking::kShared; });
}

// The members pass through a frozen layer as one larger batch.
Result as_one_batch(const VmapCall& call, std::size_t position) {
  const at::Tensor input = call.operand(position).leading();
  call.stack[position] = input.flatten(0, 1);
  call.op.call(call.stack);
  call.stack = {call.stack[0].toTensor().unflatten(0, {call.members, input.size(1)})};
  return Stacking::kLeading;
}

// Each member is a group. The first layer, whose input all members share, just gets more output channels.
Result convolution(const VmapCall& call) {
  const Stacked input = call.operand(0);
  const auto groups = call.op.position_of("groups");
  if (!groups || input.rank() != call.operand(1).rank()) return std::nullopt;
  if (are_shared(call, {1, 2})) return as_one_batch(call, 0);
  const bool transposed = call.op.position_of("output_padding").has_value();
  if (input.stacking != Stacking::kShared || transposed || call.stack[*groups].toInt() != 1) {
    call.stack[0] = input.channels();
    multiply(call, "groups");
  }
  join_members(call, 1);
  join_members(call, 2);
  return finish(call, Stacking::kChannels);
}

Result linear(const VmapCall& call) {
  const Stacked input = call.operand(0);
  const Stacked bias = call.operand(2);
  if (are_shared(call, {1, 2}) && input.rank() > 1) return as_one_batch(call, 0);
  if (call.operand(1).stacking == Stacking::kShared || call.operand(1).rank() != 2) return std::nullopt;
  if (input.stacking == Stacking::kShared && input.rank() == 2) {
    join_members(call, 1);
    join_members(call, 2);
    return finish(call, Stacking::kChannels);
  }
  const at::Tensor x = input.leading();
  const at::Tensor weight = call.operand(1).leading().transpose(1, 2);
  const at::Tensor rows = x.dim() == 2 ? x.unsqueeze(1) : x.flatten(1, -2);
  Shape shape = x.sizes().vec();
  shape.back() = weight.size(2);
  const at::Tensor product =
      bias.tensor.defined() ? at::baddbmm(bias.leading().unsqueeze(1), rows, weight) : at::bmm(rows, weight);
  call.stack = {at::_unsafe_view(product, shape)};
  return Stacking::kLeading;
}

// Handles addmm, which GPT-2's linear layers use.
Result added_product(const VmapCall& call) {
  return are_shared(call, {0, 2}) && call.operand(0).rank() == 1 ? as_one_batch(call, 1) : std::nullopt;
}

Result by_member(const VmapCall& call) { return call_by_member(call); }

// Channels are independent, so the members can be concatenated along the channel dimension.
Result normalisation(const VmapCall& call) {
  for (std::size_t i = 1; i < call.stack.size(); ++i) join_members(call, i);
  call.stack[0] = call.operand(0).channels();
  multiply(call, "num_groups");
  return finish(call, Stacking::kChannels);
}

// Handles an operator such as max_pool2d, whose name says how many dimensions follow the channels.
Result pooling(const VmapCall& call) {
  const std::int64_t spatial = call.node.op[call.node.op.find_first_of("123")] - '0';
  if (call.operand(0).rank() != spatial + 2) return std::nullopt;
  call.stack[0] = call.operand(0).channels();
  return finish(call, Stacking::kChannels);
}

// The members are folded into the batch dimension.
Result attention(const VmapCall& call) {
  const at::Tensor query = call.operand(0).leading();
  if (query.dim() != 5 || call.operand(1).rank() != 4 || call.operand(2).rank() != 4) return std::nullopt;
  for (std::size_t i = 0; i < 4; ++i) {  // The operands are query, key, value and mask.
    if (!call.stack[i].isTensor()) continue;
    at::Tensor operand = call.operand(i).leading();
    while (operand.dim() < query.dim()) operand = operand.unsqueeze(1);
    call.stack[i] = operand.expand({-1, query.size(1), -1, -1, -1}).flatten(0, 1);
  }
  call.op.call(call.stack);
  call.stack = {call.stack[0].toTensor().unflatten(0, {call.members, query.size(1)})};
  return Stacking::kLeading;
}

// LibTorch's rule for stacked indices honours padding_idx for the first member only.
Result embedding(const VmapCall& call) {
  if (call.operand(1).stacking == Stacking::kShared) return std::nullopt;
  return call_by_member(call);
}

// Runs the operator unchanged if all operands are stacked alike. functorch would return a view of the result,
// which costs the next in-place operator a copy in backward.
Result elementwise(const VmapCall& call) {
  const Stacked first = call.operand(0);
  if (first.stacking == Stacking::kShared) return std::nullopt;
  for (std::size_t i = 1; i < call.stack.size(); ++i) {
    const Stacked other = call.operand(i);
    if (!other.tensor.defined() || (other.stacking == Stacking::kShared && other.rank() == 0)) continue;
    if (other.stacking != first.stacking || other.rank() != first.rank() || other.rank() == 0)
      return std::nullopt;
    if (first.stacking == Stacking::kChannels && other.tensor.size(1) != first.tensor.size(1))
      return std::nullopt;
  }
  return finish(call, first.stacking);
}

struct Rule {
  const char* pattern;
  Result (*apply)(const VmapCall&);
};

constexpr std::array<Rule, 19> kRules{{
    {"aten::conv[123]d*", convolution},
    {"aten::conv_transpose[123]d*", convolution},
    {"aten::linear", linear},
    {"aten::addmm", added_product},
    {"lockstep::linear_cross_entropy", by_member},
    {"*::*batch_norm", normalisation},
    {"aten::instance_norm", normalisation},
    {"aten::group_norm", normalisation},
    {"aten::*[xg]_pool[123]d", pooling},
    {"aten::upsample_*[123]d*", pooling},
    {"aten::scaled_dot_product_attention", attention},
    {"aten::embedding", embedding},
    {"aten::dropout*", elementwise},
    {"aten::hardswish*", elementwise},
    {"aten::hardsigmoid*", elementwise},
    {"aten::hardtanh*", elementwise},
    {"aten::leaky_relu*", elementwise},
    {"aten::relu*", elementwise},
    {"aten::gelu*", elementwise},
}};

}  // namespace

std::optional<Stacking> call_by_rule(const VmapCall& call) {
  const auto* rule =
      std::ranges::find_if(kRules, [&](const Rule& entry) { return matches(call.node.op, entry.pattern); });
  if (rule != kRules.end()) return rule->apply(call);
  return call.op.pointwise ? elementwise(call) : std::nullopt;
}

}  // namespace lockstep

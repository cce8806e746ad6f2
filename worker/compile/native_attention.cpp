#include "worker/compile/native_attention.h"

#include <ATen/SDPBackend.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <algorithm>

#include "worker/compile/matcher.h"
#include "worker/graph/prune.h"
#include "worker/kernels/attention.h"

namespace lockstep {
namespace {

constexpr const char* kNativeAttention = "lockstep::attention";
// The operator takes LibTorch's arguments, but with Q, K and V in one list.
enum AttentionArgument : std::uint8_t { kOperands, kMask, kDropout, kCausal, kScale, kGroupedQueries };

// Returns the [B, G, S, D] that Transformers' repeat_kv turned into `repeated` [B, G x n, S, D], or kNone.
Value before_repeating(const Matcher& m, Value repeated) {
  const Value expanded = m.operand(repeated, "aten::reshape", 0);
  const Value unsqueezed = m.operand(expanded, "aten::expand", 0);
  const Value heads = m.operand(unsqueezed, "aten::unsqueeze", 0);
  const Shape grouped = m.shape_of(heads);
  const Shape all = m.shape_of(expanded);
  if (grouped.size() != 4 || all.size() != 5 || std::min({grouped[1], grouped[3], all[2]}) < 0)
    return Matcher::kNone;
  const bool repeats = m.shape_of(unsqueezed) == Shape{grouped[0], grouped[1], 1, grouped[2], grouped[3]} &&
                       all == Shape{grouped[0], grouped[1], all[2], grouped[2], grouped[3]} &&
                       m.shape_of(repeated) == Shape{grouped[0], grouped[1] * all[2], grouped[2], grouped[3]};
  return repeats ? heads : Matcher::kNone;
}

std::vector<Value> operands_of(const Matcher& m, const Node& attention) {
  std::vector<Value> qkv = attention.inputs();
  qkv.resize(3);
  if (const Node* unbind = m.call(qkv[0], "aten::unbind.int");
      unbind != nullptr && unbind->outputs == qkv && number_argument(*unbind, 1).value_or(0) == 0)
    return unbind->inputs();
  const Value key = before_repeating(m, qkv[1]);
  const Value value = before_repeating(m, qkv[2]);
  if (key != Matcher::kNone && value != Matcher::kNone && m.shape_of(key)[1] == m.shape_of(value)[1] &&
      m.shape_of(qkv[0]).size() == 4 && m.shape_of(qkv[0])[1] == m.shape_of(qkv[1])[1])
    return {qkv[0], key, value};
  return qkv;
}

// A GPU's fused kernels take grouped keys and values only in half precision and without a mask. Otherwise
// LibTorch would fall back to its math backend, which keeps all the scores.
void repeat_unless_fused(Tensors& qkv, const Attention& attention) {
  if (at::autocast::is_autocast_enabled(at::kCUDA)) {
    for (at::Tensor& part : qkv)
      part = at::autocast::cached_cast(at::autocast::get_autocast_dtype(at::kCUDA), part, at::kCUDA);
  }
  const auto backend = [&] {
    return static_cast<at::SDPBackend>(at::_fused_sdp_choice(qkv[0], qkv[1], qkv[2], {}, attention.dropout,
                                                             attention.causal, attention.scale,
                                                             /*enable_gqa=*/true));
  };
  if (!attention.mask.defined() && backend() != at::SDPBackend::math) return;
  for (at::Tensor& heads : std::span(qkv).subspan(1))
    heads = heads.unsqueeze(2).expand({-1, -1, qkv[0].size(1) / heads.size(1), -1, -1}).flatten(1, 2);
}

void call_attention(Stack& stack) {
  auto mask = stack[kMask].toOptional<at::Tensor>();
  // A mask that the model makes with the default type stays float32 under --dtype float64.
  if (mask && mask->is_floating_point() &&
      stack[kOperands].toTensorList().get(0).scalar_type() == at::kDouble)
    mask = mask->to(at::kDouble);
  const Attention attention{stack[kOperands].toTensorVector(), mask.value_or(at::Tensor()),
                            stack[kDropout].toDouble(), stack[kCausal].toBool(),
                            stack[kScale].toOptional<double>()};
  if (!at::autocast::is_autocast_enabled(at::kCPU) && suits_attention(attention)) {
    stack = {attend(attention)};
    return;
  }
  Tensors qkv = attention.operands.size() == 1 ? attention.operands[0].unbind() : attention.operands;
  if (qkv[0].is_cuda() && qkv[0].dim() == 4 && stack[kGroupedQueries].toBool())
    repeat_unless_fused(qkv, attention);
  stack = {at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], mask, attention.dropout, attention.causal,
                                            attention.scale, stack[kGroupedQueries].toBool())};
}

}  // namespace

Graph with_native_attention(Graph graph, const BoundOperators& bound) {
  const Matcher matcher(graph, bound);
  bool bypasses = false;
  for (int number = 0; Node& node : graph.nodes) {
    const auto is_overwritten = [&, node_number = number++](Value value) {
      return matcher.aliases().last_write(value) > node_number;
    };
    // The native backward reads the operands and the result, whereas LibTorch may keep copies of them.
    if (node.op != "aten::scaled_dot_product_attention" ||
        std::ranges::any_of(node.inputs(), is_overwritten) ||
        std::ranges::any_of(node.outputs, is_overwritten))
      continue;
    const std::vector<Value> operands = operands_of(matcher, node);
    const bool changed = operands.back() != node.inputs().at(2);
    node.op = kNativeAttention;
    node.arguments.erase(node.arguments.begin(), node.arguments.begin() + 2);
    node.arguments.resize(kGroupedQueries + 1, Deferred::kSchemaDefault);
    node.arguments[kOperands] = operands;
    if (changed && operands.size() == 3) node.arguments[kGroupedQueries] = true;
    bypasses = bypasses || changed;
  }
  return bypasses ? without_dead_nodes(std::move(graph), bound) : graph;
}

BoundOperators native_attention() {
  static const c10::FunctionSchema kSchema = torch::jit::parseSchema(
      "lockstep::attention(Tensor[] operands, Tensor? attn_mask=None, float dropout_p=0., "
      "bool is_causal=False, float? scale=None, bool enable_gqa=False) -> Tensor");
  return {{kNativeAttention, {.call = call_attention, .schema = &kSchema, .random = true}}};
}

}  // namespace lockstep

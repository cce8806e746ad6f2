#include "worker/compile/gpu_support.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/names.h"
#include "worker/graph/operators.h"

namespace lockstep {
namespace {

// The CUDA backward of these operators adds with atomics, and deterministic_pooling() has no substitute.
// LibTorch itself refuses any that this list misses, though only in the first step.
constexpr std::array kNondeterministic{"aten::*upsample_*linear[123]d*", "aten::*upsample_bicubic2d*",
                                       "aten::adaptive_max_pool[123]d",  "aten::avg_pool3d",
                                       "aten::fractional_max_pool*",     "aten::grid_sampler*",
                                       "aten::max_pool3d_with_indices"};

}  // namespace

void refuse_missing_cuda_kernels(const Graph& graph) {
  for (const Node& node : graph.nodes) {
    const auto op = find_operator(node.op);
    if (!op || op->schema == nullptr) continue;
    const auto handle = c10::Dispatcher::singleton().findSchema(op->schema->operator_name());
    if (handle && !handle->hasComputedKernelForDispatchKey(c10::DispatchKey::CUDA))
      throw bad_input(
          "'{}' uses {}, which has no CUDA kernel; write it with other operators, or use --device cpu",
          node.module, node.op);
  }
}

void refuse_nondeterministic_backward(const Graph& graph, const std::set<std::string>& trained) {
  std::vector<bool> needs_gradient(graph.value_count);
  for (const auto& [name, value] : graph.tensors) needs_gradient[value.index] = trained.contains(name);
  for (const Node& node : graph.nodes) {
    if (node.without_gradient || node.op == "aten::detach" || node.op.starts_with("aten::sym_") ||
        std::ranges::none_of(node.inputs(), [&](Value value) { return needs_gradient[value.index]; }))
      continue;
    if (std::ranges::any_of(kNondeterministic,
                            [&](const char* pattern) { return matches(node.op, pattern); }))
      throw bad_input("--deterministic: '{}' uses {}, whose backward has no deterministic form on a GPU",
                      node.module, node.op);
    for (const Value output : node.outputs) needs_gradient[output.index] = true;
  }
}

}  // namespace lockstep

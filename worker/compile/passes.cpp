#include "worker/compile/passes.h"

#include <fmt/ranges.h>

#include <array>

#include "worker/compile/causal_masks.h"
#include "worker/compile/fuser.h"
#include "worker/compile/gpu_support.h"
#include "worker/compile/inductor/cut.h"
#include "worker/compile/labelled_logits.h"
#include "worker/compile/narrow_activations.h"
#include "worker/compile/narrow_weights.h"
#include "worker/compile/own_attention.h"
#include "worker/compile/own_kernels.h"
#include "worker/compile/patterns.h"
#include "worker/compile/segments.h"
#include "worker/compile/selected_token.h"
#include "worker/compile/spelled_attention.h"
#include "worker/compile/substitutes/substitutes.h"
#include "worker/compile/sync_batch_norm.h"
#include "worker/graph/print.h"

namespace lockstep {
namespace {

bool joins_operators(const CompileOptions& options) { return options.joins_operators; }

// They take one member at a time.
bool takes_own_kernels(const CompileOptions& options) {
  return options.own_kernels && !options.on_gpu() && options.vmap_members == 1;
}

void widen_weights(BoundGraph& bound, const CompileOptions& options) {
  const auto widener = std::make_shared<Widener>(c10::typeMetaToScalarType(options.weights.dtype()));
  bound.graph = with_widening(std::move(bound.graph), options.narrow);
  bound.operators.merge(Widener::operators(widener));
  bound.pack = std::bind_front(&Widener::pack, widener);
}

constexpr std::array kPasses{
    // First, so that its errors name the operators that the user wrote.
    Pass{"check_gpu_support", [](const CompileOptions& options) { return options.on_gpu(); },
         [](BoundGraph& bound, const CompileOptions& options) {
           refuse_missing_cuda_kernels(bound.graph);
           if (options.deterministic) refuse_nondeterministic_backward(bound.graph, options.trained);
         }},
    Pass{"sync_batch_norm", [](const CompileOptions& options) { return options.sync_batch_norm != nullptr; },
         [](BoundGraph& bound, const CompileOptions& options) {
           bound.graph = with_sync_batch_norm(std::move(bound.graph));
           bound.operators[std::string(kSyncBatchNorm)] = sync_batch_norm(options.sync_batch_norm);
         }},
    Pass{"patterns", joins_operators,
         [](BoundGraph& bound, const CompileOptions& options) {
           bound.graph = with_gelu(without_identities(std::move(bound.graph)), bound.operators);
           // vmap has no rules for the others, and Inductor fuses them by itself.
           if (options.vmap_members > 1 || options.code_cache) return;
           bound.operators.merge(rotary_operators());
           bound.graph = with_rotary(with_rms_norm(std::move(bound.graph), bound.operators), bound.operators);
         }},
    // It changes strides, as our kernels do.
    Pass{"selected_token", [](const CompileOptions& options) { return options.own_kernels; },
         [](BoundGraph& bound, const CompileOptions&) {
           bound.graph = with_selected_token_only(std::move(bound.graph), bound.operators);
         }},
    Pass{"labelled_logits", joins_operators,
         [](BoundGraph& bound, const CompileOptions&) {
           bound.graph = with_labelled_logits(std::move(bound.graph));
           bound.operators.merge(labelled_logits());
         }},
    // Autocast would round the bias, which the spelled-out form adds in float32.
    Pass{"spelled_attention",
         [](const CompileOptions& options) { return takes_own_kernels(options) && !options.mixed_precision; },
         [](BoundGraph& bound, const CompileOptions&) {
           bound.graph = with_spelled_attention(std::move(bound.graph), bound.operators);
         }},
    // The CPU's own kernel, which takes no 16-bit type, skips what a mask hides.
    Pass{"causal_masks",
         [](const CompileOptions& options) {
           return options.joins_operators && options.vmap_members == 1 &&
                  (options.on_gpu() || options.code_cache || options.mixed_precision);
         },
         recognise_causal_masks},
    // After the masks, whose makers must not be bound.
    Pass{"narrow_activations", [](const CompileOptions& options) { return options.mixed_precision; },
         allow_narrow_activations},
    Pass{"layered_rnns", [](const CompileOptions&) { return true; },
         [](BoundGraph& bound, const CompileOptions&) { bound.operators.merge(layered_rnns()); }},
    Pass{"masked_assignments", [](const CompileOptions& options) { return options.on_gpu(); },
         [](BoundGraph& bound, const CompileOptions&) { bound.operators.merge(masked_assignments()); }},
    Pass{"deterministic_pooling",
         [](const CompileOptions& options) { return options.on_gpu() && options.deterministic; },
         [](BoundGraph& bound, const CompileOptions&) { bound.operators.merge(deterministic_pooling()); }},
    // Before the blocks are cut, since each of their operators decides how it takes a weight.
    Pass{"narrow_weights",
         [](const CompileOptions& options) { return !options.narrow.empty() && options.code_cache; },
         widen_weights},
    // What the passes above have bound stays outside the blocks, and those below get what is left.
    Pass{"inductor", [](const CompileOptions& options) { return options.code_cache != nullptr; },
         inductor::cut_into_blocks},
    // On a GPU, it only spares the copies of grouped keys and values.
    Pass{"own_attention",
         [](const CompileOptions& options) {
           return takes_own_kernels(options) ||
                  (options.on_gpu() && options.joins_operators && options.vmap_members == 1);
         },
         [](BoundGraph& bound, const CompileOptions&) {
           bound.operators.merge(own_attention());
           bound.graph = with_own_attention(std::move(bound.graph), bound.operators);
         }},
    Pass{"own_kernels", takes_own_kernels,
         [](BoundGraph& bound, const CompileOptions&) {
           bound.graph = with_own_kernels(std::move(bound.graph));
           bound.operators.merge(own_kernels());
         }},
    Pass{"fuse_chains", takes_own_kernels, fuse_chains},
    Pass{"narrow_weights",
         [](const CompileOptions& options) { return !options.narrow.empty() && !options.code_cache; },
         widen_weights},
    // Last, since it counts nodes.
    Pass{"recompute", [](const CompileOptions& options) { return !options.recomputed.empty(); },
         [](BoundGraph& bound, const CompileOptions& options) {
           bound.recomputed = segments_of(bound.graph, bound.operators, options.recomputed);
         }},
};

}  // namespace

std::span<const Pass> passes() { return kPasses; }

BoundGraph run_passes(Graph graph, const CompileOptions& options, const PassObserver& observer) {
  BoundGraph bound{std::move(graph)};
  if (observer) observer("given", bound);
  for (const Pass& pass : passes()) {
    if (!pass.applies(options)) continue;
    auto tensors = bound.graph.tensors;
    pass.run(bound, options);
    bound.graph.tensors.merge(tensors);  // callers bind them by position, so unread ones must stay
    if (observer) observer(pass.name, bound);
  }
  return bound;
}

std::string to_text(const BoundGraph& bound) {
  std::set<std::string> used;
  for (const Node& node : bound.graph.nodes) {
    if (bound.operators.contains(node.op)) used.insert(node.op);
  }
  std::string text = to_text(bound.graph);
  if (!used.empty()) text += fmt::format("bound: {}\n", fmt::join(used, ", "));
  for (const Segment& segment : bound.recomputed) {
    text += fmt::format("recomputed: {} nodes from '{}' to '{}'\n", segment.end - segment.begin,
                        bound.graph.nodes[segment.begin].module, bound.graph.nodes[segment.end - 1].module);
  }
  return text;
}

}  // namespace lockstep

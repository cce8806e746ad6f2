#include "worker/compile/passes.h"

#include <fmt/ranges.h>

#include <array>

#include "worker/compile/causal_masks.h"
#include "worker/compile/fuser.h"
#include "worker/compile/gpu_support.h"
#include "worker/compile/half_activations.h"
#include "worker/compile/half_weights.h"
#include "worker/compile/inductor/cut.h"
#include "worker/compile/labelled_logits.h"
#include "worker/compile/native_attention.h"
#include "worker/compile/native_kernels.h"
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

// The native kernels take one member at a time.
bool takes_native_kernels(const CompileOptions& options) {
  return options.native_kernels && !options.on_gpu() && options.vmap_members == 1;
}

void upcast_weights(BoundGraph& bound, const CompileOptions& options) {
  const auto upcaster = std::make_shared<Upcaster>(c10::typeMetaToScalarType(options.weights.dtype()));
  bound.graph = with_upcasts(std::move(bound.graph), options.half);
  bound.operators.merge(Upcaster::operators(upcaster));
  bound.pack = std::bind_front(&Upcaster::pack, upcaster);
}

constexpr std::array kPasses{
    // This check runs first, so that its errors name the operators that the user wrote.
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
           // vmap has no rules for RMSNorm and the rotary embedding, and Inductor fuses them by itself.
           if (options.vmap_members > 1 || options.code_cache) return;
           bound.operators.merge(rotary_operators());
           bound.graph = with_rotary(with_rms_norm(std::move(bound.graph), bound.operators), bound.operators);
         }},
    // This pass changes strides, as the native kernels do, so the same option enables it.
    Pass{"selected_token", [](const CompileOptions& options) { return options.native_kernels; },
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
         [](const CompileOptions& options) {
           return takes_native_kernels(options) && !options.mixed_precision;
         },
         [](BoundGraph& bound, const CompileOptions&) {
           bound.graph = with_spelled_attention(std::move(bound.graph), bound.operators);
         }},
    // Native CPU attention already skips what a mask hides, but it does not run in half precision.
    Pass{"causal_masks",
         [](const CompileOptions& options) {
           return options.joins_operators && options.vmap_members == 1 &&
                  (options.on_gpu() || options.code_cache || options.mixed_precision);
         },
         recognise_causal_masks},
    // This pass follows causal_masks, which ignores a mask that is computed by bound operators.
    Pass{"half_activations", [](const CompileOptions& options) { return options.mixed_precision; },
         allow_half_activations},
    Pass{"layered_rnns", [](const CompileOptions&) { return true; },
         [](BoundGraph& bound, const CompileOptions&) { bound.operators.merge(layered_rnns()); }},
    Pass{"masked_assignments", [](const CompileOptions& options) { return options.on_gpu(); },
         [](BoundGraph& bound, const CompileOptions&) { bound.operators.merge(masked_assignments()); }},
    Pass{"deterministic_pooling",
         [](const CompileOptions& options) { return options.on_gpu() && options.deterministic; },
         [](BoundGraph& bound, const CompileOptions&) { bound.operators.merge(deterministic_pooling()); }},
    // Upcasts are inserted before Inductor cuts its blocks, since each operator decides how to take a weight.
    Pass{"half_weights",
         [](const CompileOptions& options) { return !options.half.empty() && options.code_cache; },
         upcast_weights},
    // Operators bound by earlier passes stay outside the blocks, and later passes get the remaining nodes.
    Pass{"inductor", [](const CompileOptions& options) { return options.code_cache != nullptr; },
         inductor::cut_into_blocks},
    // On a GPU, this pass only saves the copies of grouped keys and values.
    Pass{"native_attention",
         [](const CompileOptions& options) {
           return takes_native_kernels(options) ||
                  (options.on_gpu() && options.joins_operators && options.vmap_members == 1);
         },
         [](BoundGraph& bound, const CompileOptions&) {
           bound.operators.merge(native_attention());
           bound.graph = with_native_attention(std::move(bound.graph), bound.operators);
         }},
    Pass{"native_kernels", takes_native_kernels,
         [](BoundGraph& bound, const CompileOptions&) {
           bound.graph = with_native_kernels(std::move(bound.graph));
           bound.operators.merge(native_kernels());
         }},
    Pass{"fuse_chains", takes_native_kernels, fuse_chains},
    Pass{"half_weights",
         [](const CompileOptions& options) { return !options.half.empty() && !options.code_cache; },
         upcast_weights},
    // This pass runs last, since segments refer to nodes by index.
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
    bound.graph.tensors.merge(tensors);  // Callers bind tensors by position, so unread ones must stay.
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

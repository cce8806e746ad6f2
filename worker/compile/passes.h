#pragma once

#include <functional>
#include <memory>
#include <set>
#include <span>
#include <string>

#include "worker/core/tensors.h"
#include "worker/graph/recompute.h"
#include "worker/graph/saved_tensors.h"

namespace lockstep {

namespace inductor {
class Cache;
}

// A SumOverRanks replaces a float64 tensor with its sum over the ranks.
using SumOverRanks = std::function<void(const at::Tensor&)>;

struct CompileOptions {
  at::TensorOptions weights;  // type and device of the weights
  bool native_kernels = false;
  // Below this many elements, one LibTorch call costs less than setting up a fused normalisation.
  std::int64_t least_fused_normalisation = 1 << 14;
  bool joins_operators = false;  // This enables the fusions that work on any device and in any layout.
  bool mixed_precision = false;
  bool deterministic = false;
  std::set<std::string> trained;  // names of the tensors that get gradients
  SumOverRanks sync_batch_norm;   // If this is set, BatchNorm takes its statistics over all ranks.

  // With more than 1, an array's members run at once, and each tensor is [members, ...] unless `shared`.
  std::int64_t vmap_members = 1;
  std::set<std::string> shared;
  std::set<std::string> unfused;  // These modules still run member by member.

  std::set<std::string> half;        // These frozen tensors are in half precision, not the weights' type.
  std::set<std::string> recomputed;  // Backward recomputes the activations of these modules.

  std::shared_ptr<inductor::Cache> code_cache;  // If this is set, TorchInductor compiles the graph.
  std::set<std::string> blocks;                 // TorchInductor compiles these modules one by one.

  bool on_gpu() const { return !weights.device().is_cpu(); }
};

// A BoundGraph is a graph with the operators that it takes from Lockstep instead of LibTorch's dispatcher.
struct BoundGraph {
  Graph graph;
  BoundOperators operators;
  std::vector<Segment> recomputed;
  SavedTensorsHooks::Pack pack;  // If set, this hook packs what autograd saves outside `recomputed`.
};

// A Pass is one step of compilation. It may rewrite nodes, bind operators, or refuse the graph with bad
// input. The graph's inputs, tensors and outputs must keep their meaning.
struct Pass {
  std::string_view name;
  bool (*applies)(const CompileOptions&);
  void (*run)(BoundGraph&, const CompileOptions&);
};

// Returns the passes in the order in which they run.
std::span<const Pass> passes();

// A PassObserver sees the original graph under the name "given", and the result of each pass that applies.
using PassObserver = std::function<void(std::string_view pass, const BoundGraph&)>;

BoundGraph run_passes(Graph graph, const CompileOptions& options, const PassObserver& observer = {});

// Prints the graph, followed by its bound operators and its recomputed segments.
std::string to_text(const BoundGraph& bound);

}  // namespace lockstep

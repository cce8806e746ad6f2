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

// Replaces a float64 tensor with its sum over the ranks.
using SumOverRanks = std::function<void(const at::Tensor&)>;

struct CompileOptions {
  at::TensorOptions weights;  // their type and device
  bool native_kernels = false;
  // In elements. Below it, LibTorch's one call costs less than setting up a fused normalisation's passes.
  std::int64_t least_fused_normalisation = 1 << 14;
  bool joins_operators = false;  // on any device, and in any layout
  bool mixed_precision = false;
  bool deterministic = false;
  std::set<std::string> trained;  // the tensors that get gradients
  SumOverRanks sync_batch_norm;   // if set, BatchNorm takes its statistics over all ranks

  // Above 1, all members of an array run at once, and each tensor is [members, ...] unless it is `shared`.
  std::int64_t vmap_members = 1;
  std::set<std::string> shared;
  std::set<std::string> unfused;  // modules that run member by member all the same

  std::set<std::string> half;        // frozen tensors that come in 16 bits, and not in the weights' type
  std::set<std::string> recomputed;  // modules whose activations backward computes again

  std::shared_ptr<inductor::Cache> code_cache;  // if set, the graph runs as code that TorchInductor generates
  std::set<std::string> blocks;                 // modules that are compiled one by one

  bool on_gpu() const { return !weights.device().is_cpu(); }
};

// A graph, and the operators that it takes from Lockstep and not from LibTorch's dispatcher.
struct BoundGraph {
  Graph graph;
  BoundOperators operators;
  std::vector<Segment> recomputed;
  SavedTensorsHooks::Pack pack;  // if set, what autograd keeps outside those segments
};

// One step of compiling. It may rewrite nodes, bind operators, or refuse the graph with bad input. The
// graph's inputs, tensors and outputs must keep their meaning.
struct Pass {
  std::string_view name;
  bool (*applies)(const CompileOptions&);
  void (*run)(BoundGraph&, const CompileOptions&);
};

// In the order in which they run.
std::span<const Pass> passes();

// Called with the graph as it was "given", and again after each pass that applies, with that one's name.
using PassObserver = std::function<void(std::string_view pass, const BoundGraph&)>;

BoundGraph run_passes(Graph graph, const CompileOptions& options, const PassObserver& observer = {});

// The graph, and then which of its operators are bound and which nodes are recomputed.
std::string to_text(const BoundGraph& bound);

}  // namespace lockstep

#pragma once

#include <set>
#include <string>

#include "worker/graph/graph.h"

// These checks throw bad input, naming the module, for a graph that would fail in its first step on a GPU.
namespace lockstep {

void refuse_missing_cuda_kernels(const Graph& graph);

// `graph` is a training graph, and `trained` names the parameters that get gradients.
void refuse_nondeterministic_backward(const Graph& graph, const std::set<std::string>& trained);

}  // namespace lockstep

#pragma once

#include <set>
#include <string>

#include "worker/graph/graph.h"

// What a GPU would fail on in the first step, refused before it. Each throws bad input that names the module.
namespace lockstep {

void refuse_missing_cuda_kernels(const Graph& graph);

// Of a training graph, whose parameters `trained` get gradients.
void refuse_nondeterministic_backward(const Graph& graph, const std::set<std::string>& trained);

}  // namespace lockstep

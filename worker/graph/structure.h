#pragma once

#include <set>

#include "worker/graph/graph.h"

// These functions infer each parameter's role from a model's graph and names.
namespace lockstep {

// Returns the weights of the matrix products and convolutions whose results feed another such layer.
// Embeddings, even tied ones, and the output layers are excluded.
std::set<std::string> hidden_matrices(const Model& model);

// Returns each layer's parameters, including frozen ones, in the order in which forward reaches the layers.
//
// A layer is a numbered module, such as blocks.3, layer2.0 or fc1, or all that lies between two of them. If
// none is numbered, each module is a layer. A layer without a matrix, such as a norm, joins the previous one,
// except for the head after the last numbered module, whose matrix may be the embedding.
std::vector<std::vector<std::string>> find_layers(const Model& model);

// Returns the numbered modules that contain layers, such as blocks.3 or layer2.0, but not fc1.
std::set<std::string> repeated_blocks(const Model& model);

// Describes the model to the parts of the engine that know no graphs.
ModelSpec spec_of(const Model& model);

}  // namespace lockstep

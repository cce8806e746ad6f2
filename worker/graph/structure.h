#pragma once

#include <set>

#include "worker/graph/graph.h"

// What a model's graph and names say about the part that each parameter plays.
namespace lockstep {

// The weights of matrix products and convolutions whose results go on to another. That leaves out embeddings,
// even tied ones, and the output layers.
std::set<std::string> hidden_matrices(const Model& model);

// The parameters of each layer, frozen ones too, in the order in which forward reaches the layers.
//
// A layer is a numbered module, such as blocks.3, layer2.0 or fc1, or all that lies between two of them. In a
// model without any, it is a module. One that holds no matrix, such as a norm, joins the layer before it.
// What follows the last numbered module never does: it is the head, whose matrix may be the embedding.
std::vector<std::vector<std::string>> find_layers(const Model& model);

// The numbered modules that have layers within them, such as blocks.3 or layer2.0, but not fc1.
std::set<std::string> repeated_blocks(const Model& model);

// Describes the model to the parts of the engine that know no graphs.
ModelSpec spec_of(const Model& model);

}  // namespace lockstep

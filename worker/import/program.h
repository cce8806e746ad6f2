#pragma once

#include <nlohmann/json_fwd.hpp>

#include "worker/graph/graph.h"

// This file parses the graph of a torch.export archive from its JSON.
namespace lockstep {

using Json = nlohmann::json;

struct Program {
  Graph graph;  // The graph's tensors have the archive's names.
  std::vector<std::string> input_names;
  std::vector<std::string> parameters;
  std::vector<std::string> buffers;  // Only buffers in the state dict are listed.
  std::vector<std::string> constants;
};

// Tensors of `weight_type` take the run's type, and every device becomes the run's.
Program parse_program(const Json& model, Element weight_type);

// Returns the type in which the graph takes its first floating parameter, or float32 if there is none.
Element first_parameter_type(const Json& model);

// Decodes the export schema's dtype code. Returns nothing for complex and 8-bit floating types.
std::optional<Element> element_of(const Json& code);
Shape shape_of(const Json& sizes);

}  // namespace lockstep

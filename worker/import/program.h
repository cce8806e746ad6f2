#pragma once

#include <nlohmann/json_fwd.hpp>

#include "worker/graph/graph.h"

// The graph of a torch.export archive, from its JSON.
namespace lockstep {

using Json = nlohmann::json;

struct Program {
  Graph graph;  // its tensors go by the archive's names
  std::vector<std::string> input_names;
  std::vector<std::string> parameters;
  std::vector<std::string> buffers;  // those in the state dict
  std::vector<std::string> constants;
};

// Tensors of `weight_type` take the run's type, and every device becomes the run's.
Program parse_program(const Json& model, Element weight_type);

// Of the first floating parameter, as the graph takes it; float32 if there is none.
Element first_parameter_type(const Json& model);

// From the schema's code of a type. Empty for complex and 8-bit floating types.
std::optional<Element> element_of(const Json& code);
Shape shape_of(const Json& sizes);

}  // namespace lockstep

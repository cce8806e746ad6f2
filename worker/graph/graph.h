#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

// Every model is plain data in this form, so that one executor runs it and one pass can rewrite it.
namespace lockstep {

using Shape = std::vector<std::int64_t>;

// A tensor that flows through a graph.
struct Value {
  int index = -1;
};

// std::monostate is None.
using Argument =
    std::variant<std::monostate, Value, bool, std::int64_t, double, std::string, Shape, std::vector<Value>>;

struct Node {
  std::string op;                   // a dispatcher name: "aten::conv2d", "aten::add.Tensor"
  std::vector<Argument> arguments;  // in the schema's order; defaults at the end may be left out
  std::vector<Value> outputs;
  std::string module;  // "layer1.0.conv1"

  std::vector<Value> inputs() const {
    std::vector<Value> values;
    for (const Argument& argument : arguments) {
      if (const auto* value = std::get_if<Value>(&argument)) values.push_back(*value);
      if (const auto* list = std::get_if<std::vector<Value>>(&argument))
        values.insert(values.end(), list->begin(), list->end());
    }
    return values;
  }
};

struct Graph {
  int value_count = 0;
  std::vector<Value> inputs;
  std::map<std::string, Value> tensors;  // the parameters and buffers that it reads
  std::vector<Node> nodes;               // in order of execution
  std::vector<Value> outputs;
};

struct Init {
  enum class Kind : std::uint8_t { kConstant, kUniform, kNormal };

  Kind kind = Kind::kConstant;
  double scale = 0;  // the constant, the bound, or the standard deviation
};

struct TensorSpec {
  enum class Role : std::uint8_t { kParameter, kBuffer, kCounter };  // a counter is an int64 buffer

  std::string name;
  Shape shape;
  Role role;
  Init init;
};

// Two graphs over one set of tensors.
struct Model {
  std::vector<TensorSpec> tensors;
  Graph training;
  Graph evaluation;
};

}  // namespace lockstep

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "worker/core/model_spec.h"

// Every model is plain data in this form, so that one executor runs it and one pass can rewrite it.
namespace lockstep {

// What flows through a graph: a tensor, or a number such as the batch size.
struct Value {
  int index = -1;  // in a list, -1 is None

  bool operator==(const Value&) const = default;
};

// Arguments that are known only when a run starts. kAutocastType is the weights' type unless autocast is on.
enum class Deferred : std::uint8_t { kSchemaDefault, kDevice, kWeightType, kAutocastType };

struct Complex {
  double real;
  double imaginary;
};

using Size = std::variant<std::int64_t, Value>;

// std::monostate is None. Types, layouts and memory formats are LibTorch's integers.
using Argument = std::variant<std::monostate, Value, bool, std::int64_t, double, std::string, Shape,
                              std::vector<Value>, std::vector<Size>, std::vector<double>, Deferred, Complex>;

struct Node {
  std::string op;                   // a dispatcher name: "aten::conv2d", "aten::add.Tensor"
  std::vector<Argument> arguments;  // in the schema's order; defaults at the end may be left out
  std::vector<Value> outputs;       // with lists flattened
  std::string module;               // "layer1.0.conv1"
  bool without_gradient = false;
  bool without_autocast = false;

  std::vector<Value> inputs() const;
};

std::vector<Value> values_in(const Argument& argument);

// Calls `visit` with each Value that may be a tensor, those in lists too, so that it can replace them.
void for_each_tensor_argument(Node& node, const std::function<void(Value&)>& visit);

using TensorNames = std::map<std::string, Value>;

struct TensorType {
  Element type;
  Shape shape;  // -1 where it is symbolic
};

struct Graph {
  int value_count = 0;
  std::vector<Value> inputs;
  TensorNames tensors;      // the parameters and buffers that it reads
  std::vector<Node> nodes;  // in order of execution
  std::vector<Value> outputs;
  std::map<int, TensorType> types;  // by value, for those that an exporter made

  Value new_value() { return {value_count++}; }
};

// One sample of an input or output. An extent of -1 may be anything.
struct IoSpec {
  std::string name;
  Element type = Element::kFloat32;
  Shape shape;
};

// How a file that another library has saved may name a model's tensors.
struct CheckpointNames {
  std::string base_prefix;  // of the part that a file of a model without a head has
  std::map<std::string, std::vector<std::string>> saved_as;  // the consecutive pieces of a tensor
  std::vector<std::string> ignored;                          // patterns of what older versions saved too
};

// A LoRA layer of peft's, which multiplies what its adapter adds by `scaling`.
struct Adapter {
  double scaling;
  double alpha;
};

// What the exporter has found a model's own loss to be.
enum class LossForm : std::uint8_t {
  kMean,   // or a sum of terms that the graph shows
  kRatio,  // its last operator divides a sum by a count
  kSum,    // over the samples
};

// What an imported model says of itself. A built-in one is made to fit the data instead.
struct Signature {
  std::vector<IoSpec> inputs;
  bool returns_loss = false;  // as its first output, a mean over the batch
  std::optional<IoSpec> prediction;
  std::string fingerprint;  // of the training graph, and not of the weights
  LossForm loss_form = LossForm::kMean;
  bool may_couple_samples = false;  // its results may depend on which samples share a forward pass
  // Its training loss needs no attention_mask for texts that are padded on the right, and unlabelled there.
  bool ignores_right_padding = false;
  std::string stored_type;  // of most of its weights, as in "bfloat16"; empty if the exporter did not say
  CheckpointNames checkpoint_names;
  std::map<std::string, Adapter> adapters;  // by module
  std::string evaluation_fingerprint;
};

// Two graphs over one set of tensors.
struct Model {
  std::vector<TensorSpec> tensors;
  Graph training;
  Graph evaluation;
  std::optional<Signature> signature;
  bool needs_default_strides = false;  // its results would change with channels last
  std::optional<Graph> counting;       // gives the denominators of its loss, ahead of the training graph
};

}  // namespace lockstep

#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "worker/core/model_spec.h"

// Every model is plain data in these types, so that one executor runs it and one pass can rewrite it.
namespace lockstep {

// A Value names a tensor, or a number such as the batch size, that flows through a graph.
struct Value {
  int index = -1;  // In a list, an index of -1 means None.

  bool operator==(const Value&) const = default;
};

// A Deferred argument is known only at run time. kAutocastType is the weights' type unless autocast is on.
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
  std::string op;                   // dispatcher name, such as "aten::conv2d" or "aten::add.Tensor"
  std::vector<Argument> arguments;  // Arguments follow the schema's order; trailing defaults are optional.
  std::vector<Value> outputs;       // A list result is flattened into one value per tensor.
  std::string module;               // module path, such as "layer1.0.conv1"
  bool without_gradient = false;
  bool without_autocast = false;

  std::vector<Value> inputs() const;
};

std::vector<Value> values_in(const Argument& argument);

// Calls `visit` with each Value that may be a tensor, including those in lists. `visit` may replace them.
void for_each_tensor_argument(Node& node, const std::function<void(Value&)>& visit);

using TensorNames = std::map<std::string, Value>;

struct TensorType {
  Element type;
  Shape shape;  // A symbolic dimension is -1.
};

struct Graph {
  int value_count = 0;
  std::vector<Value> inputs;
  TensorNames tensors;      // parameters and buffers that the graph reads
  std::vector<Node> nodes;  // in execution order
  std::vector<Value> outputs;
  std::map<int, TensorType> types;  // indexed by value; only exported values have a type

  Value new_value() { return {value_count++}; }
};

// An IoSpec describes one sample of an input or output. A dimension of -1 may have any size.
struct IoSpec {
  std::string name;
  Element type = Element::kFloat32;
  Shape shape;
};

// CheckpointNames says how a checkpoint from another library may name a model's tensors.
struct CheckpointNames {
  std::string base_prefix;  // A checkpoint of the model without its head lacks this prefix.
  std::map<std::string, std::vector<std::string>> saved_as;  // names of each tensor's consecutive pieces
  std::vector<std::string> ignored;  // These patterns match extra tensors that older versions saved.
};

// An Adapter describes a peft LoRA layer, which multiplies its adapter's output by `scaling`.
struct Adapter {
  double scaling;
  double alpha;
};

// LossForm is the form that the exporter found the model's loss to have.
enum class LossForm : std::uint8_t {
  kMean,   // The loss is a mean, or a sum of terms that are visible in the graph.
  kRatio,  // The loss's last operator divides a sum by a count.
  kSum,    // The loss is a sum over the samples.
};

// A Signature describes an imported model. A built-in model has none, since it is built to fit the data.
struct Signature {
  std::vector<IoSpec> inputs;
  bool returns_loss = false;  // If set, the first output is the loss, a mean over the batch.
  std::optional<IoSpec> prediction;
  std::string fingerprint;  // The fingerprint covers the training graph, but not the weights.
  LossForm loss_form = LossForm::kMean;
  bool may_couple_samples = false;  // If set, results may depend on which samples share a forward pass.
  // If set, the training loss needs no attention_mask for right-padded texts whose padding has no labels.
  bool ignores_right_padding = false;
  std::string stored_type;  // Most weights have this type, such as "bfloat16". It is empty if unknown.
  CheckpointNames checkpoint_names;
  std::map<std::string, Adapter> adapters;  // indexed by module
  std::string evaluation_fingerprint;
};

// A Model has a training graph and an evaluation graph over one set of tensors.
struct Model {
  std::vector<TensorSpec> tensors;
  Graph training;
  Graph evaluation;
  std::optional<Signature> signature;
  bool needs_default_strides = false;  // If set, channels-last tensors would change the results.
  std::optional<Graph> counting;       // This graph runs before training's to count the loss's denominators.
};

}  // namespace lockstep

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/context.h"
#include "worker/graph/executor.h"

namespace lockstep {

// Where one tensor lies in a flat buffer.
struct Slot {
  std::string name;
  Shape shape;
  Shape strides;
  std::int64_t offset;
  std::int64_t length;

  at::Tensor view_in(const at::Tensor& flat) const;
};

// One rank's copy of a model. Its tensors are views into a few flat buffers, so that a broadcast, an
// all-reduce or an update is one pass.
class Replica {
 public:
  Replica(const Model& model, const Context& context);

  // A function of the seed and each tensor's name, with `prefix` before it.
  void initialise(std::int64_t seed, std::string_view prefix);

  Tensors train(const Tensors& inputs) const;
  Tensors evaluate(const Tensors& inputs) const;

  // Under PyTorch's names, in the model's order.
  const NamedTensors& tensors() const { return tensors_; }
  Tensors flat_buffers() const { return {weights_, frozen_, buffers_, counters_}; }

  // The parameters that are trained, in the order in which backward finishes them.
  const std::vector<Slot>& slots() const { return slots_; }
  const Tensors& parameters() const { return parameters_; }
  const at::Tensor& weights() const { return weights_; }
  const at::Tensor& buffers() const { return buffers_; }
  const at::Tensor& counters() const { return counters_; }

  // The first BatchNorm that evaluate() has given a single value per channel.
  const std::optional<std::string>& single_value_batch_norm() const { return single_value_batch_norm_; }

 private:
  const Context& context_;
  std::vector<TensorSpec> specs_;
  at::Tensor weights_;
  at::Tensor frozen_;
  at::Tensor buffers_;
  at::Tensor counters_;
  std::vector<Slot> slots_;
  Tensors parameters_;
  NamedTensors tensors_;
  std::unique_ptr<Executor> training_;
  std::unique_ptr<Executor> evaluation_;
  mutable std::optional<std::string> single_value_batch_norm_;
};

at::ScalarType weight_type(const Config& config);

// Zeros, in memory that the communicator reduces best.
at::Tensor flat_zeros(const Context& context, std::int64_t length, at::ScalarType type);

// Which of `names` match one of `patterns`. A pattern that matches none is bad input, named by `flag`.
std::vector<bool> select_by_patterns(const std::vector<std::string>& names,
                                     const google::protobuf::RepeatedPtrField<std::string>& patterns,
                                     std::string_view flag);

}  // namespace lockstep

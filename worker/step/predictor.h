#pragma once

#include "worker/core/batch.h"
#include "worker/core/metrics.h"

namespace lockstep {

// A task has a Predictor if its model gives one prediction per sample. Batches are of the evaluation split.
class Predictor {
 public:
  virtual ~Predictor() = default;

  // Returns each member's predictions. The batch needs no target.
  virtual Tensors predict(const Batch& batch) = 0;
  // Returns [samples, classes], or an undefined tensor unless the task classifies.
  virtual at::Tensor probabilities(const at::Tensor& predictions) const = 0;

  virtual bool has_user_metrics() const = 0;
  // Works like Task::evaluate(), and adds to `kept` each member's predictions, followed by any targets.
  virtual at::Tensor evaluate_keeping(const Batch& batch, Tensors& kept) = 0;
  // Returns the user's metrics for one member. `write` gives a safetensors file of the whole split, whose
  // batches are `outputs.N` and `targets.N`.
  using ResultWriter = std::function<void(const ByteSink&)>;
  virtual std::vector<Metric> user_metrics(const ResultWriter& write) = 0;
};

}  // namespace lockstep

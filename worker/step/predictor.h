#pragma once

#include "worker/core/batch.h"
#include "worker/core/metrics.h"

namespace lockstep {

// What a task adds if its model gives one prediction for each sample. Batches are of the evaluation split.
class Predictor {
 public:
  virtual ~Predictor() = default;

  // By member. The batch needs no target.
  virtual Tensors predict(const Batch& batch) = 0;
  // [samples, classes]; undefined unless the task classifies.
  virtual at::Tensor probabilities(const at::Tensor& predictions) const = 0;

  virtual bool has_user_metrics() const = 0;
  // Task::evaluate(), which also adds to `kept` each member's predictions, and then the targets if there are
  // any.
  virtual at::Tensor evaluate_keeping(const Batch& batch, Tensors& kept) = 0;
  // The user's metrics of one member. `results` is a safetensors file of the whole split: `outputs.N` and
  // `targets.N`, in one piece unless their sizes vary.
  virtual std::vector<Metric> user_metrics(std::string_view results) = 0;
};

}  // namespace lockstep

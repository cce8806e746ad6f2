#pragma once

#include <stdexcept>

#include "worker/step/stepper.h"
#include "worker/step/task.h"

namespace lockstep {

// In this task, the user's Python loads the batches and runs the model, between the loop's begin_step() and
// end_step(). Its data sets only have a size and a fingerprint.
class PythonTask : public Task {
 public:
  virtual std::unique_ptr<Stepper> make_stepper(const SampleOrder& order, Cursor start) = 0;
  // Evaluates that many `samples`, or all if it is 0. Returns nothing if a rank was asked to stop.
  // Collective.
  virtual std::optional<Evaluations> evaluate_samples(std::int64_t samples, bool is_trial) = 0;
  virtual bool has_user_metrics() const = 0;

 private:
  void train(Step& /*step*/) final { throw std::logic_error("Python takes the steps"); }
  at::Tensor evaluate(const Batch& /*batch*/, Split /*split*/) final {
    throw std::logic_error("Python evaluates");
  }
  // The metrics are known only once the model has run.
  std::size_t evaluation_sums() const final { return 0; }
  Evaluation summarise(std::span<const double> /*sums*/) const final { return {}; }
};

}  // namespace lockstep

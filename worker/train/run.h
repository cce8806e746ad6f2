#pragma once

#include <memory>

#include "proto/layers.h"
#include "worker/step/python_task.h"
#include "worker/train/job.h"
#include "worker/train/monitored_metric.h"
#include "worker/train/saver.h"

namespace lockstep {

// A Run is one configuration's opened task: its data, models and state. It changes no file of the run folder.
class Run {
 public:
  // The constructor is not collective. An imported model completes the configuration, which only
  // set_micro_batch() changes from then on.
  Run(Configuration configuration, const Job& job);

  const Job& job() const { return job_; }
  const Configuration& configuration() const { return configuration_; }
  const Context& context() const { return context_; }
  RunFolder folder() const { return {context_.config.trainer().model_dir()}; }
  Task& task() const { return *task_; }
  // Returns null unless the user's Python runs the model.
  PythonTask* python_task() const { return dynamic_cast<PythonTask*>(task_.get()); }
  const MonitoredMetric& monitored() const { return monitored_; }
  ReplicatedState& state() { return state_; }
  Saver& saver() { return saver_; }

  // Loads the state as ReplicatedState::load() does. Collective.
  void load(const std::optional<Checkpoint>& checkpoint);

  // Call this before the run is planned.
  void set_micro_batch(std::int64_t batch_size, std::int64_t accumulation_steps);

 private:
  const Job& job_;
  const std::optional<Model> imported_;
  Configuration configuration_;
  const Context context_;
  std::unique_ptr<Task> task_;
  const MonitoredMetric monitored_;
  ReplicatedState state_;
  Saver saver_;
};

// Opens the run on all ranks, or throws on all. The ranks must have the same model and evaluation data. The
// caller keeps the run as a member, since a collective that a throw interrupts may still use its buffers.
std::unique_ptr<Run> open_run(Configuration configuration, const Job& job);

}  // namespace lockstep

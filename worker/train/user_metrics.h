#pragma once

#include "collectives/communicator.h"
#include "proto/manifest.pb.h"
#include "worker/train/evaluation_batches.h"
#include "worker/train/monitored_metric.h"

namespace lockstep {

// UserMetrics computes the user's metrics for one evaluation. Rank 0 holds all the predictions and targets.
// Every call is collective.
class UserMetrics {
 public:
  // In a trial before training, the function may refuse the untrained model's outputs if it takes others.
  UserMetrics(Communicator& host, Predictor& predictor, bool is_trial)
      : host_(host), predictor_(predictor), is_trial_(is_trial) {}

  // Gathers on rank 0 what Predictor::evaluate_keeping() kept of each rank's slices.
  void gather(const std::vector<SliceResult>& kept);
  // Adds the metrics of the members that have not diverged. A metric replaces the task's of the same name.
  void add_to(Evaluations& results, const RunState& state, const MonitoredMetric& monitored);

 private:
  std::vector<Metric> of_member(std::size_t member, std::size_t members);

  Communicator& host_;
  Predictor& predictor_;
  bool is_trial_;
  std::vector<Tensors> batches_;  // indexed by member; the targets come last
};

}  // namespace lockstep

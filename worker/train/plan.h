#pragma once

#include <optional>
#include <string>

#include "job/manifest.h"
#include "loader/sample_order.h"
#include "proto/layers.h"
#include "worker/step/task.h"
#include "worker/tasks/context.h"
#include "worker/train/platform.h"

// These functions plan a run from the configuration, the rank count and the checkpoint.
namespace lockstep {

// Gives a new run the defaults that a stored one may not have had.
void begin_afresh(Configuration& configuration);

// Marks the run as resumed, and keeps what its preset gave it when it began.
void resume_from(const Manifest& stored, Configuration& configuration);

// Fixes the global batch, the learning rate, the micro-batch and the accumulation. The first two are the
// checkpoint's, if there is one and they were not given. Virtual ranks take the place of `ranks`.
void resolve_batches(Configuration& configuration, const std::optional<Manifest>& stored, int ranks);

// Throws bad input that names each setting of at least `role` that differs from the checkpoint's.
// An imported model is known by its fingerprint, not by its path.
void refuse_changes(const Config& config, const std::string& model_fingerprint, const Manifest& stored,
                    About::Role role);

Config stored_config(const Manifest& stored);

// A RunPlan holds all that is settled about a training run before its first step.
struct RunPlan {
  Config config;  // params.yaml and the checkpoints record this configuration.
  int members;
  SampleOrder order;
  RunState start;
  std::string evaluation_fingerprint;  // This is empty if the mode does not evaluate.
  bool compares_afresh = false;  // The comparison restarts if the stored scores are of another evaluation.
  std::string data_fingerprint;
  std::string data_contents;
  std::string model_fingerprint;
  std::string first_version;
  Platform platform;

  Manifest manifest(const RunState& state, int ranks) const;
};

// Returns whether the learning rate depends on the run's length, and so reads decay_steps.
bool follows_run_length(const TrainerConfig& config, const Registry& registry);

// DataContents hold the checksum from Dataset::add_contents() of each split, as rank 0 finds it.
struct DataContents {
  std::string training;
  std::string evaluation;
};
// Returns rank 0's checksums on every rank. Collective.
DataContents contents_of_data(const Context& context, const Task& task);

// Throws bad input if `stored` is another run's. Unless `schedule_epochs` is 0, the rate's schedule takes the
// run to be that long.
RunPlan plan_run(const Context& context, const Task& task, const std::string& data_fingerprint,
                 const DataContents& contents, const std::optional<Manifest>& stored,
                 std::int64_t schedule_epochs);

// Refuses a command with fewer steps or epochs than the run has behind it. All ranks throw alike.
void refuse_shorter_run(const RunPlan& plan);
// Refuses a batch_size that means another global batch than a finished run had. A run that goes on keeps its
// global batch, and takes batch_size as a limit.
void refuse_other_batch(const Configuration& given, const Manifest& stored, int ranks);

SampleOrder training_order(const Config& config, const Dataset& dataset);

inline Cursor cursor_of(const RunState& state) { return {state.epoch(), state.position()}; }

// The result is an estimate under train_tokens, and kUnknownCount until a stream's last epoch has ended.
std::int64_t last_step(const TrainerConfig& config, const SampleOrder& order, const RunState& state);

}  // namespace lockstep

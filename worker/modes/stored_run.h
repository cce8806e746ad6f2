#pragma once

#include "worker/train/run.h"

// The modes that evaluate a run folder's checkpoints share these functions.
namespace lockstep {

// Opens a run with the settings and classes of the run that made the weights. Rank 0 calls `weights` for
// their path, which may be empty. Collective.
std::unique_ptr<Run> open_run_of(const std::function<fs::path()>& weights, Configuration configuration,
                                 const Job& job);

// Opens `run` with the weights of the run folder's newest checkpoint, or else of init_checkpoint or an
// imported model, and logs that it is `doing` that with them. Returns the checkpoint's manifest. Collective.
std::optional<Manifest> open_with_weights(std::unique_ptr<Run>& run, const Configuration& configuration,
                                          const Job& job, std::string_view doing);

// Throws bad input, on all ranks, unless the checkpoint is of the run's model and vocabularies.
void check_fits(const Run& run, const Manifest& stored);

// Returns the batch that validation_steps counts: --global_batch_size, or else the training run's.
std::int64_t evaluation_global_batch(const Run& run, const std::optional<Manifest>& stored);

// Adds an evaluation to the run folder's logs. Collective.
void report_evaluation(const Run& run, const RunState& state, const Evaluations& results);

}  // namespace lockstep

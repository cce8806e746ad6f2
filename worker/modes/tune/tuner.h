#pragma once

#include "worker/modes/modes.h"
#include "worker/modes/tune/brackets.h"
#include "worker/modes/tune/trial.h"
#include "worker/train/training.h"

namespace lockstep {

// A Tuner searches over hyper-parameters with a series of arrays, each an ordinary run in its own folder. The
// series is a function of the configuration and the results, so after a kill the search simply starts again:
// finished arrays answer from their checkpoints, and the interrupted one resumes.
class Tuner : public Mode {
 public:
  using Mode::Mode;

  ExitCode run() override;

 private:
  void draw_trials();
  void size_arrays();
  std::int64_t bytes_per_member(const Trial& trial);
  // run_round() and run_array() return false after a stop request.
  bool run_round(std::vector<Trial>& trials, const std::string& name, std::int64_t epochs);
  bool run_array(std::span<Trial> trials, const fs::path& folder, std::int64_t epochs);
  ExitCode conclude() const;

  const RunFolder folder_{configuration_.values.trainer().model_dir()};
  std::string monitored_metric_;
  Descriptor folder_lock_;
  std::vector<Bracket> brackets_;
  std::vector<std::vector<Trial>> drawn_;            // indexed by bracket
  std::map<std::string, std::int64_t> array_sizes_;  // keyed by Trial::group()
  std::vector<Trial> history_;
  std::unique_ptr<Run> probed_;
  std::optional<Training> training_;
};

}  // namespace lockstep

#pragma once

#include "worker/modes/tune/brackets.h"
#include "worker/modes/tune/trial.h"
#include "worker/train/run.h"

namespace lockstep {

// A search over hyper-parameters, as a series of training arrays, each an ordinary run in a folder of its
// own. The series is a function of the configuration and the results, so after a kill the search simply
// starts again: finished arrays answer from their checkpoints, and the interrupted one resumes.
class Tuner {
 public:
  Tuner(Configuration configuration, const Context& job, Requests& requests, std::string resources,
        int ranks_on_host);

  // Collective. `on_start` runs on rank 0, once the run folder is ours.
  ExitCode run(const std::function<void()>& on_start);

 private:
  void draw_trials();
  void size_arrays();
  // These return false after a stop.
  bool run_round(std::vector<Trial>& trials, const std::string& name, std::int64_t epochs);
  bool run_array(std::span<Trial> trials, const fs::path& folder, std::int64_t epochs);
  ExitCode conclude() const;

  Configuration configuration_;
  const Context& job_;
  Requests& requests_;
  std::string resources_;
  int ranks_on_host_;
  fs::path folder_;
  std::string criterion_;
  Descriptor folder_lock_;
  std::vector<Bracket> brackets_;
  std::vector<std::vector<Trial>> drawn_;            // by bracket
  std::map<std::string, std::int64_t> array_sizes_;  // by group
  std::vector<Trial> history_;
  std::unique_ptr<Run> run_;
};

}  // namespace lockstep

#pragma once

#include <optional>

#include "base/files.h"
#include "base/time.h"
#include "job/manifest.h"
#include "job/run_folder.h"
#include "worker/core/metrics.h"
#include "worker/report/console.h"
#include "worker/report/tensorboard.h"

namespace lockstep {

struct ReportSettings {
  RunFolder folder;
  int members;
  std::int64_t log_steps;
};

bool is_logged(const StepRecord& record, std::int64_t log_steps, std::int64_t last_step);
// Returns the lines that metrics.jsonl gets for a logged step.
std::string train_lines(const StepRecord& record, double rate);

// Reports a run from rank 0, to the console, metrics.jsonl, timing.csv and TensorBoard.
class Reporter {
 public:
  // With `cut`, the files first lose what was logged after it, so that each step appears once.
  Reporter(const ReportSettings& settings, const std::optional<LogCut>& cut, RunExtent extent);

  void set_last_step(std::int64_t step) { extent_.last_step = step; }
  void step_finished(const StepRecord& record);
  // Logs the evaluations, except those of members that have diverged.
  void evaluated(const RunState& state, const Evaluations& evaluations);
  // Writes one picture per member to samples/ and to TensorBoard.
  void show(std::int64_t step, const std::vector<Picture>& pictures);
  // Leaves the time since the last step out of the rates.
  void restart_clock();

 private:
  struct Tally {
    std::int64_t samples = 0;  // A sample counts once for each member that trained on it.
    Seconds time{0};

    double rate() const { return static_cast<double>(samples) / time.count(); }
  };

  void log_step(const StepRecord& record);
  void log_epoch(std::int64_t epoch);
  void log_evaluation(std::int64_t step, int member, const Evaluation& evaluation);

  RunFolder folder_;
  std::int64_t log_steps_;
  RunExtent extent_;
  OutputFile metrics_;
  std::vector<TensorBoardWriter> tensorboards_;  // indexed by member
  Console console_;
  std::int64_t timing_rows_ = 0;

  Clock::time_point last_step_end_ = Clock::now();
  Tally window_;  // The window starts at the last log line.
  Tally overall_;
  std::optional<double> smoothed_rate_;
  std::int64_t epoch_samples_ = 0;
  double epoch_start_ = 0;
};

}  // namespace lockstep

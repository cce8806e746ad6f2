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
// What metrics.jsonl gets for such a step.
std::string train_lines(const StepRecord& record, double rate);

// Rank 0's account of a run: the console, metrics.jsonl, timing.csv and TensorBoard.
class Reporter {
 public:
  // With `cut`, first drops from the files what came after it, so that each step stands there once.
  Reporter(const ReportSettings& settings, const std::optional<LogCut>& cut, RunExtent extent);

  void step_finished(const StepRecord& record);
  // Passes over the members that have diverged.
  void evaluated(const RunState& state, const Evaluations& evaluations);
  // A picture per member, into samples/ and TensorBoard.
  void show(std::int64_t step, const std::vector<Picture>& pictures);
  // Leaves the time since the last step out of the rates.
  void restart_clock();

 private:
  struct Tally {
    std::int64_t samples = 0;  // times the members that trained on them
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
  std::vector<TensorBoardWriter> tensorboards_;  // by member
  Console console_;
  std::int64_t timing_rows_ = 0;

  Clock::time_point last_step_end_ = Clock::now();
  Tally window_;  // since the last log line
  Tally overall_;
  std::optional<double> smoothed_rate_;
  std::int64_t epoch_samples_ = 0;
  double epoch_start_ = 0;
};

}  // namespace lockstep

#pragma once

#include "base/time.h"
#include "worker/core/metrics.h"

namespace lockstep {

struct RunExtent {
  std::int64_t last_step = 0;          // This may be kUnknownCount.
  std::int64_t samples_per_epoch = 0;  // A stream has 0.
};

// Prints the training log and, on a terminal, a progress bar under it.
class Console {
 public:
  Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  static void log_step(const StepRecord& record, RunExtent extent, double smoothed_rate, double overall_rate);
  void show_progress(const StepRecord& record, RunExtent extent, Seconds step_time);

 private:
  bool terminal_;
  std::int64_t steps_ = 0;
  Seconds time_{0};
  Clock::time_point last_drawn_;
};

}  // namespace lockstep

#pragma once

#include "worker/checkpoint/store.h"
#include "worker/modes/modes.h"
#include "worker/train/training.h"

namespace lockstep {

// The mode continuous_train_and_eval fine-tunes from each checkpoint of the run that init_checkpoint names.
// Each fine-tuning is an ordinary run in its own folder, so it resumes, and nothing is deleted to make room.
class ContinuousFinetuning : public Mode {
 public:
  using Mode::Mode;

  ExitCode run() override;

 private:
  std::int64_t open_folder();
  void refuse_another_source() const;
  void keep_weights(const Checkpoint& checkpoint) const;
  // Returns false if the fine-tuning was stopped.
  bool fine_tune(std::int64_t step);
  void write_metrics(std::int64_t step, const RunState& state) const;
  fs::path folder_of(std::int64_t step) const;

  const fs::path folder_ = configuration_.values.trainer().model_dir();
  const fs::path watched_ = configuration_.values.task().init_checkpoint();
  Descriptor folder_lock_;
  std::optional<Training> training_;
  double best_accuracy_ = 0;
};

}  // namespace lockstep

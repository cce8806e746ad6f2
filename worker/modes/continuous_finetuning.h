#pragma once

#include "worker/checkpoint/store.h"
#include "worker/train/run.h"

namespace lockstep {

// continuous_train_and_eval: fine-tunes from each checkpoint of the run that init_checkpoint names. Each is
// an ordinary run in a folder of its own, so each resumes, and nothing has to be deleted to make room.
class ContinuousFinetuning {
 public:
  ContinuousFinetuning(Configuration configuration, const Context& job, Requests& requests,
                       std::string resources);

  // `on_start` is called on rank 0, once the folder is ours. Collective.
  ExitCode run(const std::function<void()>& on_start);

 private:
  std::int64_t open_folder();
  void refuse_another_source() const;
  void keep_weights(const Checkpoint& checkpoint) const;
  // False if it was stopped.
  bool fine_tune(std::int64_t step);
  void write_metrics(std::int64_t step, const RunState& state) const;
  fs::path folder_of(std::int64_t step) const;

  Configuration configuration_;
  const Context& job_;
  Requests& requests_;
  std::string resources_;
  fs::path folder_;
  fs::path watched_;
  Descriptor folder_lock_;
  std::unique_ptr<Run> run_;
  double best_accuracy_ = 0;
};

}  // namespace lockstep

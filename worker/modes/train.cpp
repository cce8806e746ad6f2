#include "worker/modes/modes.h"
#include "worker/train/training.h"

namespace lockstep {
namespace {

class Train : public Mode {
 public:
  using Mode::Mode;

  ExitCode run() override { return training_.run(configuration_, {}); }

 private:
  Training training_{job_};
};

void refuse_interval(const Configuration& configuration) {
  if (configuration.values.trainer().validation_interval() != 0)
    throw bad_input("{} has no effect with --mode train_and_post_eval",
                    configuration.origin("validation_interval"));
}

}  // namespace

// This mode takes the timeout so that one file can configure both it and the job that evaluates it.
Registry::ModeEntry train_mode() {
  return {{"train", "no evaluation", "continuous_eval_timeout"},
          make_mode<Train>,
          Registry::ModeEntry::Evaluates::kNever};
}

Registry::ModeEntry train_and_eval_mode() {
  return {{"train_and_eval", "an evaluation each epoch, or --validation_interval",
           "target_accuracy early_stopping_patience"},
          make_mode<Train>};
}

Registry::ModeEntry train_and_post_eval_mode() {
  return {{"train_and_post_eval", "one evaluation, at the end", "target_accuracy", refuse_interval},
          make_mode<Train>,
          Registry::ModeEntry::Evaluates::kAtTheEnd};
}

}  // namespace lockstep

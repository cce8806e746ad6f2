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

}  // namespace

Registry::ModeEntry train_mode() {
  return {.name = "train",
          .summary = "no evaluation",
          .make = make_mode<Train>,
          .evaluates = Registry::ModeEntry::Evaluates::kNever};
}

Registry::ModeEntry train_and_eval_mode() {
  return {.name = "train_and_eval",
          .summary = "an evaluation each epoch, or --validation_interval",
          .make = make_mode<Train>};
}

Registry::ModeEntry train_and_post_eval_mode() {
  return {.name = "train_and_post_eval",
          .summary = "one evaluation, at the end",
          .make = make_mode<Train>,
          .evaluates = Registry::ModeEntry::Evaluates::kAtTheEnd};
}

}  // namespace lockstep

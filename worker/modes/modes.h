#pragma once

#include <memory>

#include "proto/layers.h"
#include "worker/train/job.h"

namespace lockstep {

// A Mode implements one value of --mode. The session keeps it until the job has ended or failed, so a mode
// holds as members whatever a collective may be using when something throws.
class Mode {
 public:
  Mode(Configuration configuration, const Job& job) : configuration_(std::move(configuration)), job_(job) {}
  virtual ~Mode() = default;

  // Every rank calls run().
  virtual ExitCode run() = 0;

 protected:
  const Configuration configuration_;
  const Job& job_;
};

// make_mode() serves as the `make` of a registry entry.
template <typename Kind>
std::unique_ptr<Mode> make_mode(const Configuration& configuration, const Job& job) {
  return std::make_unique<Kind>(configuration, job);
}

Registry::ModeEntry train_mode();
Registry::ModeEntry train_and_eval_mode();
Registry::ModeEntry train_and_post_eval_mode();
Registry::ModeEntry eval_mode();
Registry::ModeEntry continuous_eval_mode();
Registry::ModeEntry continuous_finetuning_mode();
Registry::ModeEntry tune_mode();
Registry::ModeEntry bench_data_mode();
Registry::ModeEntry doctor_mode();
Registry::ModeEntry predict_mode();
Registry::ModeEntry example_mode();
Registry::ModeEntry predict_example_mode();

}  // namespace lockstep

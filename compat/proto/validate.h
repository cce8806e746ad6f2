#pragma once

#include_next "proto/validate.h"

namespace lockstep {

// Of the modes that release 0.1 had.
inline bool reads_training_data(const TrainerConfig& config) {
  return config.mode() != "eval" && config.mode() != "continuous_eval";
}
inline bool reads_evaluation_data(const TrainerConfig& config) {
  return config.mode() != "train" && config.mode() != "bench_data";
}

}  // namespace lockstep

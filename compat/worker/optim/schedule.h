#pragma once

#include "base/names.h"
#include "proto/config.pb.h"
#include_next "worker/optim/schedule.h"

namespace lockstep {

inline double learning_rate(const TrainerConfig& config, int member, std::int64_t step, std::int64_t epoch,
                            std::int64_t last_step) {
  return learning_rate(find_named(built_in_schedules(), "schedule", config.lr_scheduler_type()), config,
                       member, step, epoch, last_step);
}

}  // namespace lockstep

#pragma once

#include "proto/validate.h"
#include "worker/context.h"
#include_next "worker/tasks/sources.h"

namespace lockstep {

inline Datasets open_splits(const Config& config, const OpenSplit& open) {
  return open_splits({reads_training_data(config.trainer()), reads_evaluation_data(config.trainer()),
                      config.task().validation_fraction(), config.task().split_seed()},
                     open);
}

inline std::optional<Vocabulary> given_vocabulary(const Config& config, const std::string& name) {
  return find_vocabulary({config.task().vocab_file(),
                          config.task().init_checkpoint(),
                          {config.trainer().model_dir()},
                          reads_training_data(config.trainer())},
                         name);
}

}  // namespace lockstep

#pragma once

#include "loader/mixed_pairs.h"
#include "loader/python/processes.h"
#include "worker/data/feeder.h"
#include "worker/data/image_pipeline.h"
#include "worker/data/open.h"
#include "worker/step/eager_step.h"
#include "worker/step/graph_learner.h"
#include "worker/tasks/context.h"

// These functions derive the settings of each component below the tasks from the configuration.
namespace lockstep {

SourceSettings source_settings(const Context& context, Split split, TargetUse use);
ImageSettings image_settings(const Context& context);
// Returns nothing unless the run mixes samples.
std::optional<MixingSettings> mixing_settings(const Context& context);
FeederSettings feeder_settings(const Context& context);
DataProcesses::Options data_process_settings(const Context& context);

FeederSettings training_feeder_settings(const Context& context);
// Returns how many samples a rank evaluates in one forward pass.
std::int64_t evaluation_rows(const Context& context);
StepSettings step_settings(const Context& context);

}  // namespace lockstep

#include "worker/tasks/sources.h"

#include "loader/formats/splits.h"
#include "worker/data/summary.h"
#include "worker/tasks/settings.h"

namespace lockstep {

Datasets open_splits(const Context& context, const OpenSplit& open) {
  const TaskConfig& task = context.config.task();
  const Registry::ModeEntry& mode = context.mode();
  Datasets datasets = open_splits(
      {mode.reads_training_data, mode.reads_evaluation_data(), task.validation_fraction(), task.split_seed()},
      open);
  DataSummary& summary = *context.summary;
  summary.finders.clear();
  for (const Split split : {Split::kTrain, Split::kEval}) {
    if (summary.origins.contains(split) && summary.settings.contains("train_files"))
      require_named_files_read(data_path(task), split, context.read_options());
  }
  log_splits(datasets, task.validation_fraction() > 0, summary, data_path(task));
  return datasets;
}

fs::path data_path(const TaskConfig& task) {
  return task.datadir().empty() ? "data/" + task.dataset() : task.datadir();
}

std::int64_t generated_count(const TaskConfig& task, Split split) {
  return split == Split::kTrain ? task.generated_samples() : task.generated_eval_samples();
}

StoredData open_source(const Context& context, Split split, TargetUse use) {
  return open_samples(source_settings(context, split, use));
}

StoredData open_pictures(const Context& context, Split split, TargetUse use) {
  return open_images(source_settings(context, split, use));
}

StoredData open_clips(const Context& context, Split split, TargetUse use) {
  return open_video(source_settings(context, split, use));
}

std::optional<Vocabulary> given_vocabulary(const Context& context, const std::string& name) {
  const TaskConfig& task = context.config.task();
  return find_vocabulary({task.vocab_file(),
                          task.init_checkpoint(),
                          {context.config.trainer().model_dir()},
                          context.mode().reads_training_data,
                          task.encoding()},
                         name);
}

}  // namespace lockstep

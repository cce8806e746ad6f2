#include "worker/tasks/context.h"

#include "base/names.h"
#include "proto/layers.h"

namespace lockstep {

const Registry::ModeEntry& Context::mode() const {
  return find_named(registry.modes, "mode", config.trainer().mode());
}

ReadOptions Context::read_options() const {
  using enum ReadOptions::LabelKind;
  const TaskConfig& task = config.task();
  return {.train_files = {task.train_files().begin(), task.train_files().end()},
          .eval_files = {task.eval_files().begin(), task.eval_files().end()},
          .path_column = task.path_column(),
          .label_columns = {task.label_column().begin(), task.label_column().end()},
          .image_dir = task.image_dir(),
          .label_kind = task.label_kind() == "names"     ? kNames
                        : task.label_kind() == "numbers" ? kNumbers
                                                         : kAuto,
          .skip_labels = {task.skip_labels().begin(), task.skip_labels().end()},
          .token_dtype = task.token_dtype() == "auto" ? "" : task.token_dtype(),
          .token_header = task.token_header(),
          .word_column = task.word_column(),
          .encoding = task.encoding(),
          .keeps_guesses = resume != nullptr && resume->keeps_guesses,
          .evaluates_only = !mode().reads_training_data,
          .predicts = mode().predicts,
          .summary = summary};
}

}  // namespace lockstep

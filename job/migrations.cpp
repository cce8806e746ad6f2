#include "job/migrations.h"

#include "base/text.h"
#include "proto/json.h"

namespace lockstep {

void migrate(Manifest& manifest) {
  if (manifest.first_version().empty()) manifest.set_first_version(manifest.lockstep_version());
  // A manifest without a count of members has two files for each member.
  if (manifest.members() == 0) manifest.set_members(manifest.files_size() / 2);
  // Before the setting `encoding` existed, text that was not UTF-8 was read as Windows-1252.
  manifest.mutable_settings()->insert({"task.encoding", "windows-1252"});
}

void migrate(const Manifest& stored, Configuration& configuration) {
  if (!stored.first_version().starts_with("0.1.")) return;
  configuration.resume.keeps_guesses = true;

  // The imagenet preset had no schedule at first.
  TrainerConfig& trainer = *configuration.values.mutable_trainer();
  const Config before = from_texts({stored.settings().begin(), stored.settings().end()});
  if (before.task().experiment() != "imagenet" || before.trainer().warmup_epochs() > 0) return;
  if (!configuration.given("warmup_epochs")) trainer.set_warmup_epochs(0);
  if (!configuration.given("lr_scheduler_type") && before.trainer().lr_scheduler_type() == "constant")
    trainer.set_lr_scheduler_type("constant");
}

// Version 0.1 began the file with a line of the step and the best accuracy. Its earliest files have no more.
RunState read_evaluation_progress(std::string_view text) {
  RunState progress;
  if (from_json(text, progress)) return progress;
  if (!from_json(text.substr(text.find('\n') + 1), progress)) progress.Clear();
  std::vector<std::string> words = split(text, " \n");
  words.resize(2);
  progress.set_step(parse_number<std::int64_t>(words[0]).value_or(0));
  progress.set_best_accuracy(parse_number<double>(words[1]).value_or(0));
  return progress;
}

}  // namespace lockstep

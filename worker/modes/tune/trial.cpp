#include "worker/modes/tune/trial.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/text.h"
#include "job/run_folder.h"
#include "proto/members.h"
#include "proto/validate.h"
#include "worker/checkpoint/frozen_file.h"

namespace lockstep {
namespace {

// Returns the trial's share of its array's time in training.
double seconds_of(const Trial& trial) {
  double seconds = 0;
  for (const std::string& line : split(try_read_file(RunFolder{trial.folder}.timing()).value_or(""), "\n")) {
    const auto cells = split(line, ",");
    if (cells.size() == 5)
      seconds += parse_number<double>(cells[3]).value_or(0) - parse_number<double>(cells[2]).value_or(0);
  }
  return seconds / trial.members;
}

}  // namespace

bool Trial::beats(const Trial& other) const { return standing_of(result) > standing_of(other.result); }

std::string Trial::group() const {
  std::string text;
  for (const Assignment& assignment : settings) {
    if (!assignment.setting->about().per_member())
      text += fmt::format("{}={} ", assignment.setting->flag(), fmt::join(assignment.words, ","));
  }
  return text;
}

Configuration configure(Configuration base, std::span<const Trial> trials) {
  for (std::size_t i = 0; i < trials[0].settings.size(); ++i) {
    auto [setting, words, origin] = trials[0].settings[i];
    if (setting->about().per_member()) {
      for (const Trial& trial : trials.subspan(1)) words.push_back(trial.settings[i].words[0]);
    }
    setting->assign(base.values, words);
    base.origins[setting->key()] = origin;
  }
  TrainerConfig& trainer = *base.values.mutable_trainer();
  // A list as long as the trials makes each a member, even if they differ in nothing.
  while (trainer.clip_norm_size() < std::ssize(trials)) trainer.add_clip_norm(trainer.clip_norm(0));
  trainer.set_mode("train_and_eval");
  base.is_trial = true;
  const Config defaults = default_config();
  for (const char* name : {"search_space", "search", "trials", "eta", "skip_last", "max_array_size"})
    find_setting(name).copy(defaults, base.values);
  // The values serve as their own preset, since a trial may ignore a setting, as Adam does momentum.
  complete_and_validate(base, Config(base.values));
  return base;
}

void gather_checkpoint(const fs::path& folder, std::span<const Trial> trials) {
  const CheckpointStore store(folder);
  if (store.newest()) return;
  std::map<fs::path, Checkpoint> sources;
  for (const Trial& trial : trials) {
    if (sources.contains(trial.folder)) continue;
    auto found = CheckpointStore(trial.folder).newest();
    if (!found) throw bad_input("{} has lost its checkpoint", trial.folder.string());
    sources[trial.folder] = std::move(*found);
  }
  Manifest manifest = sources.begin()->second.manifest;
  const std::string frozen = manifest.frozen().name();
  const bool same_frozen = std::ranges::all_of(
      sources, [&](const auto& source) { return source.second.manifest.frozen().name() == frozen; });
  if (!same_frozen) manifest.clear_frozen();
  if (manifest.has_frozen()) {
    make_folder(folder);
    AtomicFile copy(folder / fs::path(frozen).filename());
    stream_bytes(sources.begin()->second.files.at(frozen),
                 [&](std::string_view bytes) { copy.write(bytes); });
    copy.commit();
  }

  std::vector<CheckpointStore::File> files;
  for (int member = 0; const Trial& trial : trials) {
    for (const std::string_view name : {kModelFile, kOptimizerFile}) {
      const auto produce = [&source = sources.at(trial.folder), same_frozen,
                            file = member_file(name, trial.member, trial.members)](const ByteSink& sink) {
        same_frozen ? stream_bytes(source.files.at(file), sink) : WholeWeights::of(source, file).write(sink);
      };
      files.push_back({member_file(name, member, static_cast<int>(trials.size())), produce});
    }
    ++member;
  }
  // The trials have seen the same batches, and a task's state belongs to no member.
  if (const auto& first = sources.begin()->second.files; first.contains(kStateFile))
    files.push_back({std::string(kStateFile),
                     [&first](const ByteSink& sink) { stream_bytes(first.find(kStateFile)->second, sink); }});
  manifest.clear_files();
  manifest.set_members(static_cast<int>(trials.size()));
  manifest.mutable_state()->clear_members();
  for (const Trial& trial : trials)
    *manifest.mutable_state()->add_members()->mutable_schedule() = trial.result.schedule();
  manifest.mutable_state()->clear_best_accuracy();
  store.tidy(0);
  store.commit(std::move(manifest), files, 0);
}

std::string history_table(std::span<const Trial> history) {
  std::set<std::string> metrics;
  for (const Trial& trial : history) {
    for (const auto& [name, value] : trial.result.metrics()) metrics.insert(name);
  }
  std::string text = "id,early_stop,runtime,iterations";
  for (const Assignment& assignment : history[0].settings) text += ",params." + assignment.setting->flag();
  for (const std::string& name : metrics) text += "," + csv_cell("result." + name);
  for (const Trial& trial : history) {
    text += fmt::format("\n{},{},{:.3f},{}", trial.id, trial.result.has_score() ? "False" : "True",
                        seconds_of(trial), trial.epochs);
    for (const Assignment& assignment : trial.settings)
      text += "," + csv_cell(fmt::format("{}", fmt::join(assignment.words, ",")));
    for (const std::string& name : metrics)
      text +=
          trial.result.metrics().contains(name) ? fmt::format(",{}", trial.result.metrics().at(name)) : ",";
  }
  return text + "\n";
}

}  // namespace lockstep

#include "proto/validate.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/error.h"
#include "base/names.h"
#include "base/text.h"
#include "proto/conflicts.h"
#include "proto/effects.h"
#include "proto/members.h"

namespace lockstep {
namespace {

// Returns the preset with the entry's default for `setting`, if it has one and is not the preset's own entry.
Config with_default_of(const Choice& entry, const Setting& setting, const Configuration& configuration,
                       const std::string& flag) {
  Config config = configuration.preset;
  for (const Assignment& value : parse_overrides(entry.defaults)) {
    if (value.setting == &setting && entry.name != find_setting(flag).word(configuration.preset))
      setting.assign(config, value.words);
  }
  return config;
}

// A setting that the user has left out is decided by the chosen entries that read it, which have to agree.
void apply_defaults(Configuration& configuration, const std::string& flag) {
  const auto settle = [&](const Setting& setting) {
    setting.copy(configuration.preset, configuration.values);  // A trial may have another entry's default.
    const Choice* first = nullptr;
    for (const Choice* entry : configuration.entries(flag)) {
      if (!entry->reads(setting.flag())) continue;
      const Config with_default = with_default_of(*entry, setting, configuration, flag);
      if (first != nullptr && setting.text(with_default) != setting.text(configuration.values)) {
        throw bad_input("{} and {} share --{}, but would take {} and {} by default; give it", first->name,
                        entry->name, setting.flag(), setting.text(configuration.values),
                        setting.text(with_default));
      }
      setting.copy(with_default, configuration.values);
      first = entry;
    }
  };
  for (const Choice& entry : configuration.choices.at(flag)) {
    for (const Assignment& value : parse_overrides(entry.defaults)) {
      if (!configuration.given(value.setting->key())) settle(*value.setting);
    }
  }
}

void check_member_lists(const Configuration& configuration) {
  for (const Setting& setting : all_settings()) {
    const bool may_be_empty = setting.flag() == "eps" || setting.flag() == "init_seed" ||
                              setting.flag() == "lora_alpha" ||
                              (setting.flag() == "lr" && configuration.values.trainer().lr_per_sample() > 0);
    if (setting.about().per_member() && !may_be_empty)
      configuration.require(setting.text(configuration.values) != "[]", setting.key(),
                            "expected a value, or one per member");
  }
  const auto origin = [&](const MemberList& list) {
    return configuration.origin(list.setting->key()) + list.part;
  };
  const std::vector<MemberList> lists = member_lists(configuration.values);
  for (const MemberList& list : lists) {
    const std::size_t count = list.words.size();
    if (count > kMaxMembers)
      throw bad_input("{}: an array has at most {} members, not {}", origin(list), kMaxMembers, count);
    if (count != lists[0].words.size()) {
      throw bad_input(
          "{} has {} values, but {} has {}; each list needs one value, or one per member of the array",
          origin(lists[0]), lists[0].words.size(), origin(list), count);
    }
  }
}

// Corrects the case of `name`, so that "MLP" is the model mlp unless a program has registered both.
void respell(std::string& name, const std::vector<Choice>& known) {
  const auto alike =
      std::ranges::find(known, to_lower(name), [](const Choice& choice) { return to_lower(choice.name); });
  if (alike != known.end() && std::ranges::count(known, name, &Choice::name) == 0) name = alike->name;
}

void complete(Configuration& configuration) {
  Config& config = configuration.values;
  TaskConfig& task = *config.mutable_task();
  task.set_experiment(to_lower(task.experiment()));
  for (const auto& [flag, name] : {std::pair("model", task.mutable_model()),
                                   {"task", task.mutable_kind()},
                                   {"dataset", task.mutable_dataset()}}) {
    if (const auto known = configuration.choices.find(flag); known != configuration.choices.end())
      respell(*name, known->second);
  }
  TrainerConfig& trainer = *config.mutable_trainer();
  if (trainer.model_dir().empty()) trainer.set_model_dir("runs/" + config.task().experiment());
  // The user's warm-up replaces the preset's.
  const std::array warmups{"warmup_steps", "warmup_epochs", "warmup_ratio"};
  for (const char* name : warmups) {
    const auto given = std::bind_front(&Configuration::given, &configuration);
    if (!given(name) && std::ranges::any_of(warmups, given)) find_setting(name).assign(config, {"0"});
  }
  RuntimeConfig& runtime = *config.mutable_runtime();
  if (runtime.amp() && runtime.mixed_precision_dtype() == "none")
    runtime.set_mixed_precision_dtype("float16");
}

void check_data(const Configuration& configuration) {
  const TaskConfig& task = configuration.values.task();
  const auto require = std::bind_front(&Configuration::require, &configuration);
  // An imported model has yet to say how many channels it takes.
  const std::int64_t channels =
      names_a_file(task.model()) && !configuration.given("channels") ? 3 : task.channels();
  const auto per_channel = [&](int count) { return count == 1 || count == channels; };

  require(per_channel(task.mean_size()), "mean", "expected one value, or one per channel");
  require(per_channel(task.stddev_size()), "stddev", "expected one value, or one per channel");
  require(task.dataset().find('/') == std::string::npos, "dataset",
          "takes a name; give a path with --datadir");
  require(!task.download() || task.dataset() != "demo", "download",
          "the demo set is generated; name another with --dataset or --experiment");
  const auto bounds = [](const auto& values) { return values.size() == 2 && values[0] <= values[1]; };
  require(bounds(task.crop_scale()), "crop_scale", "expected the least and the greatest value");
  require(bounds(task.crop_ratio()), "crop_ratio", "expected the least and the greatest value");
  require(task.data_source().empty() || matches(task.data_source(), "?*:?*"), "data_source",
          "expected file.py:function");
  if (!task.encoding().empty()) to_utf8("", task.encoding().c_str(), configuration.origin("encoding"));
  require(task.init_exclude().empty() || !task.init_checkpoint().empty(), "init_exclude",
          "needs an --init_checkpoint");
  require(task.color_jitter_size() != 2 && task.color_jitter_size() <= 4, "color_jitter",
          "expected one value, or brightness, contrast, saturation and optionally hue");
  require(task.color_jitter_size() < 4 || task.color_jitter(3) <= 0.5, "color_jitter",
          "the hue can change by at most 0.5");
}

void check_training(const Configuration& configuration) {
  const TrainerConfig& trainer = configuration.values.trainer();
  const RuntimeConfig& runtime = configuration.values.runtime();
  const auto require = std::bind_front(&Configuration::require, &configuration);
  require(trainer.decay_steps() == 0 || trainer.decay_steps() > trainer.warmup_steps(), "decay_steps",
          "must be larger than --warmup_steps");
  require(trainer.global_batch_size() == 0 || trainer.global_batch_size() >= trainer.accumulation_steps(),
          "accumulation_steps", "can't exceed --global_batch_size");
  const double scale = parse_number<double>(runtime.loss_scale()).value_or(0);
  require(runtime.loss_scale() == "dynamic" || (scale > 0 && scale < 1e38), "loss_scale",
          "expected 'dynamic' or a number above 0");
  require(runtime.device() != "cpu" || runtime.all_reduce_alg() != "nccl", "all_reduce_alg",
          "nccl needs --device cuda");
  require(
      runtime.device() != "cuda" || runtime.all_reduce_alg() == "auto" || runtime.all_reduce_alg() == "nccl",
      "all_reduce_alg", runtime.all_reduce_alg() + " needs --device cpu");
  for (const std::string& name : trainer.allow_change()) {
    try {
      if (name != "data") find_setting(name);
    } catch (const Error& error) {
      require(false, "allow_change", error.what());
    }
  }
}

}  // namespace

void complete_and_validate(Configuration& configuration, const Config& preset) {
  complete(configuration);
  std::vector<const Choice*> choices;
  for (const auto& [flag, values] : configuration.choices) {
    std::ranges::copy(configuration.entries(flag), std::back_inserter(choices));
    apply_defaults(configuration, flag);
  }
  check_member_lists(configuration);
  refuse_settings_without_effect(configuration, preset);
  refuse_conflicts(configuration);
  check_data(configuration);
  for (const Choice* choice : choices) {
    if (choice->check) choice->check(configuration);
  }
  check_training(configuration);
}

}  // namespace lockstep

#include "proto/effects.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/text.h"
#include "proto/validate.h"

namespace lockstep {
namespace {

struct View {
  const TaskConfig& task;
  const TrainerConfig& trainer;
  const RuntimeConfig& runtime;
  const Configuration& all;

  explicit View(const Configuration& given)
      : task(given.values.task()),
        trainer(given.values.trainer()),
        runtime(given.values.runtime()),
        all(given) {}

  bool task_is(std::string_view names) const {
    return std::ranges::count(split(names, " "), task.kind()) > 0;
  }
  bool reads_text() const { return task_is("transformer bert tagger"); }
  bool reads_no_images() const { return reads_text() || task_is("pointnet_cls pointnet_seg"); }
  bool decays_weights() const {
    const auto any_above_0 = [](const auto& values) {
      return !values.empty() && std::ranges::max(values) > 0;
    };
    return any_above_0(trainer.weight_decay()) ||
           std::ranges::any_of(trainer.param_groups(),
                               [&](const ParamGroup& group) { return any_above_0(group.weight_decay()); });
  }
  // A params.yaml has both lr and lr_per_sample, since the first start computes one from the other.
  bool overrides_scaled_rate() const {
    return !trainer.lr().empty() && !all.resume.resumes && all.origin("lr_per_sample") == "--lr_per_sample" &&
           trainer.lr(0) != trainer.lr_per_sample() * static_cast<double>(trainer.global_batch_size());
  }
};

// While `holds`, the `settings` have no effect. `reason` completes the message, and may show the value of
// `cause`.
struct Rule {
  std::string_view settings;
  bool (*holds)(View);
  std::string_view cause;
  std::string_view reason = "with --{} {}";
};

// These rules are checked before anything is opened. A rule names the built-in tasks that ignore a setting
// where a task that a program adds may well read it.
constexpr auto kEarlyRules = std::to_array<Rule>({
    {"image_size channels mean stddev crop_padding flip resize_size random_resized_crop exif_orientation "
     "cache "
     "download trivial_augment color_jitter random_erasing",
     [](View c) { return c.reads_no_images(); }, "task"},
    {"num_classes", [](View c) { return c.reads_text() || c.task_is("dcgan multitask"); }, "task"},
    {"download", [](View c) { return c.task_is("video"); }, "task"},
    {"data_source", [](View c) { return c.reads_no_images() || c.task_is("dcgan video multitask"); }, "task"},
    {"augment", [](View c) { return c.reads_text(); }, "task"},
    {"device_data", [](View c) { return c.reads_no_images() || c.task_is("multitask"); }, "task"},
    {"target_accuracy", [](View c) { return c.task_is("dcgan"); }, "task"},
    {"width", [](View c) { return names_a_file(c.task.model()); }, "model"},
    {"task_weights", [](View c) { return c.task.task_sampler() == "uniform"; }, "task_sampler",
     "with --{} {}; it needs joint or proportional or annealed"},
    {"anneal_epochs", [](View c) { return c.task.task_sampler() != "annealed"; }, "task_sampler",
     "with --{} {}; it needs annealed"},
    {"crop_scale crop_ratio", [](View c) { return !c.task.random_resized_crop(); }, "random_resized_crop"},
    {"split_seed", [](View c) { return c.task.validation_fraction() == 0; }, "validation_fraction"},
    {"download_url", [](View c) { return !c.task.download(); }, "download"},
    {"datadir dataset download fake_data", [](View c) { return !c.task.data_source().empty(); },
     "data_source"},
    {"vocab_file", [](View c) { return c.task.fake_data(); }, "fake_data"},
    {"ema_warmup", [](View c) { return c.trainer.ema_decay() == 0; }, "ema_decay"},
    {"trials", [](View c) { return c.trainer.search() != "random"; }, "search",
     "with --{} {}; it needs random"},
    {"eta skip_last", [](View c) { return c.trainer.search() != "hyperband"; }, "search",
     "with --{} {}; it needs hyperband"},
    {"early_stopping_min_delta", [](View c) { return c.trainer.early_stopping_patience() == 0; },
     "early_stopping_patience"},
    {"warmup_epochs warmup_ratio", [](View c) { return c.trainer.warmup_steps() > 0; }, "warmup_steps"},
    {"warmup_ratio", [](View c) { return c.trainer.warmup_epochs() > 0; }, "warmup_epochs"},
    {"slice_threads", [](View c) { return c.trainer.virtual_ranks() == 0; }, "virtual_ranks"},
    {"profile_steps profile_operators", [](View c) { return c.runtime.profile_step() == 0; }, "profile_step"},
    {"loss_scale", [](View c) { return c.runtime.mixed_precision_dtype() != "float16"; },
     "mixed_precision_dtype", "with --{} {}; it needs float16"},
    {"compile", [](View c) { return c.runtime.fusion() == "on"; }, "fusion"},
    {"datadir dataset download fake_data data_source python cache_dir encoding channels_last fusion unfused "
     "own_kernels print_graphs steps_in_flight",
     [](View c) { return c.runtime.engine() == "eager"; }, "engine"},
    {"streams shuffle_buffer train_tokens", [](View c) { return c.runtime.engine() != "eager"; }, "engine",
     "here; it is for lockstep.fit and lockstep.Job"},
});

// These rules wait until the run is open, since an imported model or a checkpoint may settle what they read.
constexpr auto kLateRules = std::to_array<Rule>({
    {"resize_size",
     [](View c) { return c.task.resize_size() > 0 && c.task.resize_size() < c.task.image_size(); },
     "image_size", "below --{}"},
    {"python", [](View c) { return c.task.data_source().empty() && !c.runtime.compile(); }, "compile",
     "without --data_source or --{}"},
    {"split_seed", [](View c) { return c.task.validation_fraction() == 0; }, "validation_fraction",
     "without --{}"},
    {"no_decay", [](View c) { return !c.decays_weights(); }, "weight_decay", "without --{}"},
    {"trivial_augment color_jitter random_erasing", [](View c) { return !c.task.augment(); }, "augment",
     "with --{}={}"},
    {"eta skip_last", [](View c) { return c.trainer.mode() != "tune"; }, "mode", "without --{} tune"},
    {"lr_per_sample", [](View c) { return c.overrides_scaled_rate(); }, "lr",
     "while there is an --{0}; pass --{0}= as well"},
});

using IsChosen = std::function<bool(const Setting&)>;

void apply_rules(std::span<const Rule> rules, const Configuration& configuration, const IsChosen& is_chosen,
                 std::vector<Error>& errors) {
  for (const Rule& rule : rules) {
    if (!rule.holds(View(configuration))) continue;
    const std::string reason = fmt::format(fmt::runtime(rule.reason), rule.cause,
                                           find_setting(rule.cause).text(configuration.values));
    for (const std::string& name : split(rule.settings, " ")) {
      if (is_chosen(find_setting(name)))
        errors.push_back(bad_input("{} has no effect {}", configuration.origin(name), reason));
    }
  }
}

// Maps each setting that any entry lists to the names of the entries that list it. A model that lists a
// setting of the data only gives it an effect on any data, and takes it from no other model.
std::map<std::string, std::vector<std::string>> readers_of_settings(const std::string& flag,
                                                                    const std::vector<Choice>& entries) {
  std::map<std::string, std::vector<std::string>> readers;
  for (const Choice& entry : entries) {
    try {
      for (const std::string& setting : split(entry.settings, " "))
        if (const Setting& listed = find_setting(setting);
            !listed.about().data_dependent() || flag != "model")
          readers[listed.flag()].push_back(entry.name);
    } catch (const Error& error) {
      throw failure("the registry's entry '{}' lists an {}", entry.name, error.what());
    }
  }
  return readers;
}

bool is_read(const Configuration& configuration, const std::string& flag, const std::string& setting) {
  if (setting == "decay_steps" && std::ranges::max(configuration.values.trainer().warmup_ratio()) > 0)
    return true;
  return std::ranges::any_of(configuration.entries(flag),
                             [&](const Choice* entry) { return entry->reads(setting); });
}

}  // namespace

// A params.yaml lists every setting, so only a value that is neither the schema's nor the preset's can be
// told to be the user's choice.
void refuse_settings_without_effect(const Configuration& configuration, const Config& preset) {
  const auto is_chosen = [&, defaults = default_config()](const Setting& setting) {
    const std::string value = setting.text(configuration.values);
    return value != setting.text(defaults) && value != setting.text(preset);
  };
  for (const auto& [flag, entries] : configuration.choices) {
    // A misspelt model is refused when it is built, with the nearest name.
    if (flag == "model" && configuration.entries(flag).empty() &&
        !names_a_file(configuration.values.task().model()))
      continue;
    for (const auto& [setting, readers] : readers_of_settings(flag, entries)) {
      if (!is_chosen(find_setting(setting)) || is_read(configuration, flag, setting)) continue;
      throw bad_input("{} has no effect with --{} {}; it needs {}", configuration.origin(setting), flag,
                      find_setting(flag).text(configuration.values), fmt::join(readers, " or "));
    }
  }
  std::vector<Error> errors;
  apply_rules(kEarlyRules, configuration, is_chosen, errors);
  // Python ranks take their samples as they come. They never group them, so that may be turned off.
  for (const Setting& setting : all_settings()) {
    if (configuration.values.runtime().engine() == "eager" && setting.about().data_dependent() &&
        setting.flag() != "group_by_length" && is_chosen(setting))
      errors.push_back(
          bad_input("{} has no effect with --engine eager", configuration.origin(setting.key())));
  }
  if (!errors.empty()) throw Error(errors.front());
}

std::vector<Error> find_settings_without_effect(const Configuration& configuration,
                                                const std::set<std::string>& used,
                                                const std::string& origin) {
  std::vector<Error> errors;
  for (const Setting& setting : all_settings()) {
    if (!used.empty() && setting.about().data_dependent() && !used.contains(setting.flag()) &&
        configuration.chosen(setting))
      errors.push_back(bad_input("{} has no effect on this data{}", configuration.origin(setting.key()),
                                 origin.empty() ? "" : ": " + origin));
  }
  // Another trial of a search may give a setting its effect.
  if (!configuration.is_trial)
    apply_rules(kLateRules, configuration, std::bind_front(&Configuration::chosen, &configuration), errors);
  return errors;
}

}  // namespace lockstep

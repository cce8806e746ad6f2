#include "proto/validate.h"

#include <algorithm>
#include <array>
#include <functional>

#include "base/error.h"
#include "base/names.h"
#include "base/text.h"
#include "proto/members.h"

namespace lockstep {
namespace {

// `settings` act only while `selector` matches one of `patterns`.
struct Scope {
  std::string_view settings;
  std::string_view selector;
  std::string_view patterns;
};

constexpr std::array kScopes{
    Scope{"stem", "model", "resnet*"},
    Scope{"hidden_sizes", "model", "mlp convnet"},
    Scope{"dropout", "model", "mlp convnet mobilenet* transformer bert bilstm pointnet_cls assemblenet"},
    Scope{"num_layers", "model", "convnet transformer bert bilstm assemblenet"},
    Scope{"num_heads feed_forward_size", "model", "transformer bert"},
    Scope{"blocks", "model", "assemblenet"},
    Scope{"width", "task", "transformer bert tagger video multitask"},
    Scope{"label_smoothing mixup cutmix", "task", "classification video"},
    Scope{"sequence_length vocab_size vocab_file", "task", "transformer bert tagger"},
    Scope{"mask_fraction mask_token", "task", "bert"},
    Scope{"tag_columns use_crf word_dropout", "task", "tagger"},
    Scope{"latent_size generator_width discriminator_width", "task", "dcgan"},
    Scope{"num_points feature_transform class_choice", "task", "pointnet_cls pointnet_seg"},
    Scope{"num_frames", "task", "video"},
    Scope{"tasks task_weights task_sampler", "task", "multitask"},
    Scope{"task_weights", "task_sampler", "joint proportional annealed"},
    Scope{"anneal_epochs", "task_sampler", "annealed"},
    Scope{"crop_scale crop_ratio", "random_resized_crop", "true"},
    Scope{"split_seed", "validation_fraction", "0.* *e-*"},
    Scope{"ema_warmup", "ema_decay", "0.*[1-9]* *e-*"},
    Scope{"trials", "search", "random"},
    Scope{"eta skip_last", "search", "hyperband"},
    Scope{"early_stopping_min_delta", "early_stopping_patience", "[1-9]*"},
    Scope{"profile_steps profile_operators", "profile_step", "[1-9]*"},
    Scope{"slice_threads", "virtual_ranks", "[1-9]*"},
    Scope{"loss_scale", "mixed_precision_dtype", "float16"},
    Scope{"download_url", "download", "true"},
};

// The reverse: these act unless it matches, since a task that a program adds may well take them.
constexpr std::array kExceptions{
    Scope{
        "image_size channels mean stddev crop_padding flip resize_size random_resized_crop exif_orientation "
        "cache download trivial_augment color_jitter random_erasing",
        "task", "transformer bert tagger pointnet_*"},
    Scope{"num_classes", "task", "transformer bert tagger dcgan multitask"},
    Scope{"download", "task", "video"},
    Scope{"data_source", "task", "transformer bert tagger pointnet_* dcgan video multitask"},
    Scope{"datadir dataset download fake_data", "data_source", "*:*"},
    Scope{"warmup_epochs warmup_ratio", "warmup_steps", "[1-9]*"},
    Scope{"warmup_ratio", "warmup_epochs", "*[1-9]*"},
    Scope{"compile", "fusion", "on"},
    Scope{"augment", "task", "transformer bert tagger"},
    Scope{"device_data", "task", "transformer bert tagger pointnet_* multitask"},
    Scope{"width", "model", "*.*"},
    Scope{"vocab_file", "fake_data", "true"},
    Scope{"target_accuracy", "task", "dcgan"},
};

// For each setting that a value lists, the values that do.
std::map<std::string, std::string> readers_of_settings(const std::vector<Choice>& values) {
  std::map<std::string, std::string> readers;
  for (const Choice& value : values) {
    try {
      for (const std::string& setting : split(value.settings, " "))
        readers[find_setting(setting).flag()] += value.name + " ";
    } catch (const Error& error) {
      throw failure("the registry's entry '{}' lists an {}", value.name, error.what());
    }
  }
  return readers;
}

// The entries that a registered setting selects: its own, and then those that parameter groups name.
std::vector<const Choice*> chosen(const Configuration& configuration, const std::string& flag) {
  std::vector<const Choice*> entries;
  const auto add = [&](const std::string& name, std::string_view setting) {
    try {
      entries.push_back(find_choice(configuration.choices, flag, name));
    } catch (const Error& error) {
      throw bad_input("{}: {}", configuration.origin(setting), error.what());
    }
  };
  if (!find_setting(flag).about().registered()) return entries;
  add(find_setting(flag).word(configuration.values), flag);
  for (const ParamGroup& group : configuration.values.trainer().param_groups()) {
    if (flag == "optimizer" && !group.optimizer().empty()) add(group.optimizer(), "param_groups");
  }
  return entries;
}

bool reads(const Choice& entry, const std::string& setting) {
  return std::ranges::count(split(entry.settings, " "), setting) > 0;
}

// The preset's value stands where the entry has no default, or is the preset's own.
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
    setting.copy(configuration.preset, configuration.values);  // a trial begins as another entry's
    const Choice* first = nullptr;
    for (const Choice* entry : chosen(configuration, flag)) {
      if (!reads(*entry, setting.flag())) continue;
      const Config own = with_default_of(*entry, setting, configuration, flag);
      if (first != nullptr && setting.text(own) != setting.text(configuration.values)) {
        throw bad_input("{} and {} share --{}, but would take {} and {} by default; give it", first->name,
                        entry->name, setting.flag(), setting.text(configuration.values), setting.text(own));
      }
      setting.copy(own, configuration.values);
      first = entry;
    }
  };
  for (const Choice& entry : configuration.choices.at(flag)) {
    for (const Assignment& value : parse_overrides(entry.defaults)) {
      if (!configuration.given(value.setting->key())) settle(*value.setting);
    }
  }
}

bool is_read_otherwise(const Configuration& configuration, const std::string& flag,
                       const std::string& setting) {
  if (setting == "decay_steps" && std::ranges::max(configuration.values.trainer().warmup_ratio()) > 0)
    return true;
  return std::ranges::any_of(chosen(configuration, flag),
                             [&](const Choice* entry) { return reads(*entry, setting); });
}

// A params.yaml lists every setting, so only a value that is neither the schema's nor the preset's can be
// told to be the user's choice.
void refuse_settings_without_effect(const Configuration& configuration, const Config& preset) {
  const Config defaults = default_config();
  const auto check = [&](const Scope& scope, bool must_match) {
    const std::string selected = find_setting(scope.selector).text(configuration.values);
    const auto patterns = split(scope.patterns, " ");
    const auto is_selected = [&](const std::string& pattern) { return matches(selected, pattern); };
    if (std::ranges::any_of(patterns, is_selected) == must_match) return;
    const bool names_values = must_match && scope.patterns.find_first_of("[.:") == std::string_view::npos;
    for (const std::string& name : split(scope.settings, " ")) {
      const Setting& setting = find_setting(name);
      const std::string value = setting.text(configuration.values);
      if (value == setting.text(defaults) || value == setting.text(preset)) continue;
      throw bad_input("{} has no effect with --{} {}{}", configuration.origin(name), scope.selector, selected,
                      names_values ? fmt::format("; it needs {}", fmt::join(patterns, " or ")) : "");
    }
  };
  for (const auto& [flag, values] : configuration.choices) {
    for (const auto& [setting, readers] : readers_of_settings(values)) {
      if (!is_read_otherwise(configuration, flag, setting)) check({setting, flag, readers}, true);
    }
  }
  for (const Scope& scope : kScopes) check(scope, true);
  for (const Scope& scope : kExceptions) check(scope, false);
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

// "MLP" is the model mlp, unless a program has registered both.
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
  const RuntimeConfig& runtime = configuration.values.runtime();
  const auto require = std::bind_front(&Configuration::require, &configuration);
  // An imported model has yet to say how many channels it takes.
  const std::int64_t channels =
      names_a_file(task.model()) && !configuration.given("channels") ? 3 : task.channels();
  const auto per_channel = [&](int count) { return count == 1 || count == channels; };

  require(per_channel(task.mean_size()), "mean", "expected one value, or one per channel");
  require(per_channel(task.stddev_size()), "stddev", "expected one value, or one per channel");
  require(task.dataset().find('/') == std::string::npos, "dataset",
          "takes a name; give a path with --datadir");
  require(!task.fake_data() || !task.download(), "download", "can't be combined with --fake_data");
  require(!task.download() || task.dataset() != "demo", "download",
          "the demo set is generated; name another with --dataset or --experiment");
  const auto bounds = [](const auto& values) { return values.size() == 2 && values[0] <= values[1]; };
  require(bounds(task.crop_scale()), "crop_scale", "expected the least and the greatest value");
  require(bounds(task.crop_ratio()), "crop_ratio", "expected the least and the greatest value");
  require(task.eval_files().empty() || task.validation_fraction() == 0, "eval_files",
          "can't be combined with --validation_fraction");
  require(task.data_source().empty() || matches(task.data_source(), "?*:?*"), "data_source",
          "expected file.py:function");
  require(task.init_exclude().empty() || !task.init_checkpoint().empty(), "init_exclude",
          "needs an --init_checkpoint");
  for (const auto& [flag, on] : {std::pair("random_resized_crop", task.random_resized_crop()),
                                 {"trivial_augment", task.trivial_augment()},
                                 {"color_jitter", !task.color_jitter().empty()},
                                 {"random_erasing", task.random_erasing() > 0}})
    require(runtime.device_data() != "true" || !task.augment() || !on, "device_data",
            fmt::format("can't be combined with --{}", flag));
  require(task.color_jitter_size() != 2 && task.color_jitter_size() <= 4, "color_jitter",
          "expected one value, or brightness, contrast, saturation and optionally hue");
  require(task.color_jitter_size() < 4 || task.color_jitter(3) <= 0.5, "color_jitter",
          "the hue can change by at most 0.5");
  require(runtime.device_data() != "true" || !task.skip_bad_files(), "device_data",
          "can't be combined with --skip_bad_files");
}

void check_training(const Configuration& configuration) {
  const TrainerConfig& trainer = configuration.values.trainer();
  const RuntimeConfig& runtime = configuration.values.runtime();
  const auto require = std::bind_front(&Configuration::require, &configuration);
  require(trainer.recovery_max_trials() == 0 || member_count(configuration.values) == 1,
          "recovery_max_trials",
          "an array does not roll back: a member that diverges is frozen, and the rest go on");
  require(trainer.decay_steps() == 0 || trainer.decay_steps() > trainer.warmup_steps(), "decay_steps",
          "must be larger than --warmup_steps");
  require(trainer.global_batch_size() == 0 || trainer.global_batch_size() >= trainer.accumulation_steps(),
          "accumulation_steps", "can't exceed --global_batch_size");
  require(trainer.virtual_ranks() == 0 || !runtime.sync_batchnorm(), "sync_batchnorm",
          "can't be combined with --virtual_ranks, whose slices don't all run at once");
  require(trainer.virtual_ranks() == 0 || !trainer.auto_batch_size(), "virtual_ranks",
          "needs a number for --batch_size, since the micro-batches decide the bits");
  require(runtime.mixed_precision_dtype() == "none" || runtime.dtype() == "float32", "dtype",
          "mixed precision needs float32 weights");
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
    std::ranges::copy(chosen(configuration, flag), std::back_inserter(choices));
    apply_defaults(configuration, flag);
  }
  check_member_lists(configuration);
  refuse_settings_without_effect(configuration, preset);
  check_data(configuration);
  for (const Choice* choice : choices) {
    if (choice->check) choice->check(configuration);
  }
  check_training(configuration);
}

}  // namespace lockstep

#include "proto/validate.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/names.h"
#include "base/text.h"

namespace lockstep {
namespace {

// `setting` acts only while `selector` matches one of `patterns`.
struct Scope {
  std::string_view setting;
  std::string_view selector;
  std::string_view patterns;
};

constexpr std::array kScopes{
    Scope{"momentum", "optimizer", "sgd"},
    Scope{"nesterov", "optimizer", "sgd"},
    Scope{"beta1", "optimizer", "adam adamw"},
    Scope{"beta2", "optimizer", "adam adamw"},
    Scope{"amsgrad", "optimizer", "adam adamw"},
    Scope{"rho", "optimizer", "adadelta"},
    Scope{"eps", "optimizer", "adam adamw adadelta"},
    Scope{"step_size", "lr_scheduler_type", "step"},
    Scope{"gamma", "lr_scheduler_type", "step"},
    Scope{"decay_steps", "lr_scheduler_type", "cosine polynomial"},
    Scope{"end_lr", "lr_scheduler_type", "cosine polynomial"},
    Scope{"power", "lr_scheduler_type", "polynomial"},
    Scope{"lr_scheduler_divisor", "lr_scheduler_type", "staircase"},
    Scope{"lr_scheduler_divide_every_n_epochs", "lr_scheduler_type", "staircase"},
    Scope{"stem", "model", "resnet*"},
    Scope{"hidden_sizes", "model", "mlp"},
    Scope{"dropout", "model", "mlp"},
    Scope{"target_accuracy", "mode", "eval train_and_eval doctor"},
    Scope{"profile_steps", "profile_step", "[1-9]*"},
    Scope{"profile_operators", "profile_step", "[1-9]*"},
    Scope{"loss_scale", "mixed_precision_dtype", "float16"},
    Scope{"download_url", "download", "true"},
};

// A params.yaml lists every setting, so only a value that is neither the schema's nor the preset's can be
// told to be a wish.
void refuse_settings_without_effect(const Configuration& configuration, const Config& preset) {
  const Config defaults = default_config();
  for (const Scope& scope : kScopes) {
    const Setting& setting = find_setting(scope.setting);
    const std::string value = setting.text(configuration.values);
    if (value == setting.text(defaults) || value == setting.text(preset)) continue;
    const std::string selected = find_setting(scope.selector).text(configuration.values);
    const auto patterns = split(scope.patterns, " ");
    if (std::ranges::none_of(patterns,
                             [&](const std::string& pattern) { return matches(selected, pattern); })) {
      throw bad_input("{} has no effect with --{} {}; it needs {}", configuration.origin(scope.setting),
                      scope.selector, selected, fmt::join(patterns, " or "));
    }
  }
}

void check_member_lists(const Configuration& configuration) {
  for (const Setting& setting : all_settings()) {
    if (!setting.about().per_member()) continue;
    const std::size_t count = split_list(setting.text(configuration.values)).size();
    const bool may_be_empty = setting.flag() == "eps" ||
                              (setting.flag() == "lr" && configuration.values.trainer().lr_per_sample() > 0);
    if (count > 1 || (count == 0 && !may_be_empty)) {
      throw bad_input("{}: expected one value, not {}", configuration.origin(setting.key()), count);
    }
  }
}

void complete(Config& config) {
  TrainerConfig& trainer = *config.mutable_trainer();
  if (trainer.model_dir().empty()) trainer.set_model_dir("runs/" + config.task().experiment());
  RuntimeConfig& runtime = *config.mutable_runtime();
  if (runtime.amp() && runtime.mixed_precision_dtype() == "none")
    runtime.set_mixed_precision_dtype("float16");
}

void check_combinations(const Configuration& configuration) {
  const TaskConfig& task = configuration.values.task();
  const TrainerConfig& trainer = configuration.values.trainer();
  const RuntimeConfig& runtime = configuration.values.runtime();
  const auto require = [&](bool holds, std::string_view setting, std::string_view problem) {
    if (!holds) throw bad_input("{}: {}", configuration.origin(setting), problem);
  };
  const auto per_channel = [&](int count) { return count == 1 || count == task.channels(); };

  require(per_channel(task.mean_size()), "mean", "expected one value, or one per channel");
  require(per_channel(task.stddev_size()), "stddev", "expected one value, or one per channel");
  require(!task.fake_data() || !task.download(), "download", "can't be combined with --fake_data");
  require(!task.download() || task.dataset() != "demo", "download",
          "the demo set is generated; name another with --dataset or --experiment");
  require(!trainer.nesterov() || trainer.momentum(0) > 0, "nesterov", "needs a --momentum above 0");
  require(trainer.decay_steps() == 0 || trainer.decay_steps() > trainer.warmup_steps(), "decay_steps",
          "must be larger than --warmup_steps");
  require(trainer.global_batch_size() == 0 || trainer.global_batch_size() >= trainer.accumulation_steps(),
          "accumulation_steps", "can't exceed --global_batch_size");
  require(runtime.mixed_precision_dtype() == "none" || runtime.dtype() == "float32", "dtype",
          "mixed precision needs float32 weights");
  const double scale = parse_number<double>(runtime.loss_scale()).value_or(0);
  require(runtime.loss_scale() == "dynamic" || (scale > 0 && scale < 1e38), "loss_scale",
          "expected 'dynamic' or a number above 0");
  require(runtime.device() != "cpu" || runtime.all_reduce_alg() != "nccl", "all_reduce_alg",
          "nccl needs --device cuda");
  require(runtime.device() != "cuda" || runtime.all_reduce_alg() != "mpi", "all_reduce_alg",
          "mpi needs --device cpu");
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
  complete(configuration.values);
  check_member_lists(configuration);
  refuse_settings_without_effect(configuration, preset);
  check_combinations(configuration);
}

}  // namespace lockstep

#include "worker/train/plan.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/checksum.h"
#include "base/error.h"
#include "base/names.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "job/handle.h"
#include "job/migrations.h"
#include "proto/members.h"
#include "worker/train/monitored_metric.h"

namespace lockstep {
namespace {

constexpr std::int64_t kMaxGlobalBatch = std::int64_t{1} << 30;

bool change_is_allowed(const Config& config, const Setting& setting) {
  return std::ranges::any_of(config.trainer().allow_change(), [&](const std::string& name) {
    return name != "data" && &find_setting(name) == &setting;
  });
}

bool data_may_change(const Config& config) {
  return std::ranges::count(config.trainer().allow_change(), "data") > 0;
}

// A restart on another host may read a copy of the files, whose times are its own.
bool has_moved() { return environment_value(kEarlierFirstHostVariable).has_value(); }

void refuse_other_data(const RunPlan& plan, const Manifest& stored) {
  const auto refuse = [&](std::string_view change) {
    throw bad_input("{} holds another run: {}; choose a new --model_dir, or pass --allow_change data",
                    plan.config.trainer().model_dir(), change);
  };
  if (data_may_change(plan.config)) return;
  if (plan.data_fingerprint != stored.data_fingerprint())
    refuse(fmt::format("the training data set is {} but was {}", plan.data_fingerprint,
                       stored.data_fingerprint()));
  if (!stored.data_contents().empty() && plan.data_contents != stored.data_contents() && !has_moved())
    refuse("the training data has changed, in its values or in the size or time of a file");
}

// The steps that are left are taken to have as many tokens each as those so far.
std::int64_t step_at_last_token(std::int64_t budget, const RunState& state) {
  if (state.tokens() >= budget) return state.step();
  if (state.tokens() == 0) return kUnknownCount;
  const double each = static_cast<double>(state.tokens()) / static_cast<double>(state.step());
  return state.step() + std::llround(std::ceil(static_cast<double>(budget - state.tokens()) / each));
}

void refuse_what_needs_a_size(const TrainerConfig& config, const Registry& registry) {
  if (config.iters_per_epoch() > 0 || config.warmup_epochs() > 0) {
    throw bad_input("--{} needs the size of the data, which a stream lacks; count in steps",
                    config.iters_per_epoch() > 0 ? "iters_per_epoch" : "warmup_epochs");
  }
  if (follows_run_length(config, registry) &&
      std::max({config.train_steps(), config.train_tokens(), config.decay_steps()}) == 0) {
    throw bad_input(
        "the rate's schedule needs the length of the run, which a stream's epochs don't tell; give "
        "--train_steps, --train_tokens or --decay_steps");
  }
}

// Scores of other data or metrics can't be compared with new ones, so the last step is evaluated again.
void forget_other_evaluations(RunPlan& plan) {
  RunState& state = plan.start;
  plan.compares_afresh = !plan.evaluation_fingerprint.empty() && !state.evaluation_fingerprint().empty() &&
                         plan.evaluation_fingerprint != state.evaluation_fingerprint() && !has_moved();
  if (!plan.compares_afresh) return;
  state.clear_evaluation_fingerprint();
  state.clear_evaluated_step();
  state.clear_best_accuracy();
  state.clear_criterion();
  for (RunState::Member& member : *state.mutable_members()) {
    member.clear_stale_evaluations();
    member.clear_best_info();
  }
}

// Python's micro-batches are part of the run, since a model may couple their samples. So their size follows
// neither the rank count nor a later start's flags.
void fix_micro_batch(Configuration& configuration, const std::optional<Manifest>& stored, bool has_global) {
  TrainerConfig& config = *configuration.values.mutable_trainer();
  const std::int64_t passes = config.accumulation_steps() * std::max<std::int64_t>(config.virtual_ranks(), 1);
  const std::int64_t most = divide_up(config.global_batch_size(), has_global ? passes : 1);
  const bool is_given = configuration.given("batch_size");
  config.set_batch_size(is_given || !has_global ? std::min(config.batch_size(), most) : most);
  const std::int64_t before = stored ? stored_config(*stored).trainer().batch_size() : config.batch_size();
  if (config.batch_size() == before || change_is_allowed(configuration.values, find_setting("batch_size")) ||
      change_is_allowed(configuration.values, find_setting("global_batch_size")))
    return;
  if (is_given || passes > 1) {
    throw bad_input(
        "{} holds another run: its micro-batches have {}, not {}; choose a new --model_dir, or pass "
        "--allow_change batch_size",
        config.model_dir(), count_of(before, "sample"), config.batch_size());
  }
  config.set_batch_size(before);
}

}  // namespace

Config stored_config(const Manifest& stored) {
  return from_texts({stored.settings().begin(), stored.settings().end()});
}

Manifest RunPlan::manifest(const RunState& state, int ranks) const {
  Manifest manifest;
  *manifest.mutable_state() = state;
  manifest.set_first_version(first_version);
  manifest.set_ranks(ranks);
  manifest.set_members(members);
  manifest.set_data_fingerprint(data_fingerprint);
  manifest.set_data_contents(data_contents);
  manifest.set_model_fingerprint(model_fingerprint);
  const auto texts = to_texts(config);
  manifest.mutable_settings()->insert(texts.begin(), texts.end());
  manifest.mutable_platform()->insert(platform.begin(), platform.end());
  return manifest;
}

bool follows_run_length(const TrainerConfig& config, const Registry& registry) {
  return find_named(registry.schedules, "schedule", config.lr_scheduler_type()).uses_progress ||
         std::ranges::max(config.warmup_ratio()) > 0;
}

DataContents contents_of_data(const Context& context, const Task& task) {
  const auto of = [&](Split split) {
    Checksum checksum;
    on_first_rank(context.rank.host, [&] { task.dataset(split).add_contents(checksum); });
    return broadcast_text(context.rank.host, checksum.hex());
  };
  return {of(Split::kTrain), context.mode().reads_evaluation_data() ? of(Split::kEval) : ""};
}

RunPlan plan_run(const Context& context, const Task& task, const std::string& data_fingerprint,
                 const DataContents& contents, const std::optional<Manifest>& stored,
                 std::int64_t schedule_epochs) {
  RunPlan plan{.config = context.config,
               .members = member_count(context.config),
               .order = training_order(context.config, task.dataset(Split::kTrain)),
               .start = stored ? stored->state() : RunState(),
               .data_fingerprint = data_fingerprint,
               .data_contents = contents.training,
               .model_fingerprint = context.model_fingerprint(),
               .first_version = stored ? stored->first_version() : std::string(version())};
  if (context.mode().reads_evaluation_data()) {
    const Signature* model = context.signature();
    plan.evaluation_fingerprint =
        fmt::format("{} {} {}", fingerprint_of(task.dataset(Split::kEval)), contents.evaluation,
                    model != nullptr ? model->evaluation_fingerprint : "");
  }
  forget_other_evaluations(plan);
  TrainerConfig& trainer = *plan.config.mutable_trainer();
  if (plan.order.is_stream()) refuse_what_needs_a_size(trainer, context.registry);
  if (follows_run_length(trainer, context.registry) && trainer.decay_steps() == 0)
    trainer.set_decay_steps(schedule_epochs * plan.order.steps_per_epoch());
  if (stored) {
    refuse_changes(plan.config, plan.model_fingerprint, *stored, About::TRAINING);
    refuse_other_data(plan, *stored);
  }
  return plan;
}

SampleOrder training_order(const Config& config, const Dataset& dataset) {
  const SampleOrder order{dataset.size(),
                          config.trainer().global_batch_size(),
                          config.trainer().seed(),
                          config.task().shuffle(),
                          config.task().drop_last(),
                          config.trainer().iters_per_epoch()};
  if (order.steps_per_epoch() == 0) {
    throw bad_input("--drop_last leaves nothing: the global batch of {} exceeds the {} training samples",
                    order.global_batch, order.samples);
  }
  return order;
}

void begin_afresh(Configuration& configuration) {
  TrainerConfig& trainer = *configuration.values.mutable_trainer();
  if (trainer.ema_decay() > 0 && !configuration.given("ema_warmup")) trainer.set_ema_warmup(true);
}

void resume_from(const Manifest& stored, Configuration& configuration) {
  configuration.resume.resumes = true;
  configuration.resume.same_samples = !data_may_change(configuration.values);
  const Config before = stored_config(stored);
  const auto is_eager = [](const Config& config) { return config.runtime().engine() == "eager"; };
  if (is_eager(before) != is_eager(configuration.values)) {
    throw AgreedError(
        ExitCode::kBadInput,
        fmt::format("{} holds a run {}; go on with it in the way that it began, or choose a new --model_dir",
                    configuration.values.trainer().model_dir(),
                    is_eager(before) ? "of Python ranks" : "of a graph"));
  }
  configuration.resume.mixed_precision = before.runtime().mixed_precision_dtype();
  // A default that depends on the device or the release must not change a run that is under way, nor delete
  // the checkpoints that an earlier start was told to keep.
  for (const char* name : {"tf32", "ema_warmup", "encoding", "max_to_keep"}) {
    if (!configuration.given(name)) find_setting(name).copy(before, configuration.values);
  }
  // A metric whose direction would be asked for keeps the one that the run has gone by.
  if (const std::string& metric = configuration.values.trainer().best_checkpoint_eval_metric();
      !configuration.given("best_checkpoint_metric_comp") && goal_of_metric(metric) == Goal::kUnstated &&
      stored.state().criterion().starts_with(metric + ", ")) {
    configuration.values.mutable_trainer()->set_best_checkpoint_metric_comp(
        stored.state().criterion().substr(metric.size() + 2));
  }
  migrate(stored, configuration);
}

void resolve_batches(Configuration& configuration, const std::optional<Manifest>& stored, int ranks) {
  TrainerConfig& config = *configuration.values.mutable_trainer();
  const TrainerConfig before = stored ? stored_config(*stored).trainer() : TrainerConfig();
  if (config.virtual_ranks() > 0) ranks = static_cast<int>(config.virtual_ranks());
  const bool chosen = config.global_batch_size() > 0;
  if (!chosen) {
    const double first = static_cast<double>(config.batch_size() * config.accumulation_steps()) * ranks;
    if (!stored && first > kMaxGlobalBatch)
      throw bad_input("a global batch of {} is over the limit of {}", first, kMaxGlobalBatch);
    config.set_global_batch_size(stored ? before.global_batch_size() : static_cast<std::int64_t>(first));
  }
  if (config.lr().empty()) {
    config.add_lr(stored ? before.lr(0)
                         : config.lr_per_sample() * static_cast<double>(config.global_batch_size()));
  }

  if (configuration.values.runtime().engine() == "eager")
    return fix_micro_batch(configuration, stored, chosen);
  const std::int64_t slice = divide_up(config.global_batch_size(), ranks);
  const std::int64_t least_passes = chosen ? config.accumulation_steps() : 1;
  // A preset's batch_size is no reason to accumulate. What the first start needed stays the cap, so that
  // going on with fewer ranks takes no more memory.
  if (chosen && !configuration.given("batch_size")) {
    config.set_batch_size(
        std::max(config.batch_size(), stored ? before.batch_size() : divide_up(slice, least_passes)));
  }
  config.set_accumulation_steps(std::max(least_passes, divide_up(slice, config.batch_size())));
}

void refuse_changes(const Config& config, const std::string& model_fingerprint, const Manifest& stored,
                    About::Role role) {
  Config before = stored_config(stored);
  const int members = stored.members();
  if (members != member_count(config)) {
    throw bad_input(
        "{} holds another run: it has {}, not {}; give the same lists, or choose a new --model_dir",
        config.trainer().model_dir(), count_of(members, "member"), member_count(config));
  }
  if (!model_fingerprint.empty() && !stored.model_fingerprint().empty())
    before.mutable_task()->set_model(model_fingerprint == stored.model_fingerprint()
                                         ? config.task().model()
                                         : "another graph, from " + before.task().model());
  std::vector<std::string> names;
  std::vector<std::string> changes;
  for (const Setting& setting : all_settings()) {
    if (setting.about().role() < role || setting.text(config) == setting.text(before) ||
        change_is_allowed(config, setting))
      continue;
    names.push_back(setting.flag());
    changes.push_back(
        fmt::format("{} is {} but was {}", setting.flag(), setting.text(config), setting.text(before)));
  }
  if (names.empty()) return;
  throw bad_input("{} holds another run: {}; choose a new --model_dir, or pass --allow_change {}",
                  config.trainer().model_dir(), fmt::join(changes, ", "), fmt::join(names, ","));
}

void refuse_shorter_run(const RunPlan& plan) {
  const TrainerConfig& config = plan.config.trainer();
  const Cursor at = cursor_of(plan.start);
  const bool in_steps = config.train_steps() > 0;
  if (!in_steps && config.train_tokens() > 0) return;
  const Setting& length = find_setting(in_steps ? "train_steps" : "num_epochs");
  const std::int64_t begun = in_steps ? plan.start.step() : at.epoch + (at.position > 0 ? 1 : 0);
  if (begun <= (in_steps ? config.train_steps() : config.num_epochs()) ||
      change_is_allowed(plan.config, length))
    return;
  throw AgreedError(
      ExitCode::kBadInput,
      fmt::format(
          "{} holds a longer run: it has trained for {}, but --{} is {}; choose a new --model_dir, or "
          "pass --allow_change {} to end it where it is",
          config.model_dir(), count_of(begun, in_steps ? "step" : "epoch"), length.flag(),
          length.text(plan.config), length.flag()));
}

void refuse_other_batch(const Configuration& given, const Manifest& stored, int ranks) {
  const TrainerConfig& config = given.values.trainer();
  const TrainerConfig before = stored_config(stored).trainer();
  const std::int64_t meant = config.batch_size() * config.accumulation_steps() *
                             (config.virtual_ranks() > 0 ? config.virtual_ranks() : ranks);
  if (!given.given("batch_size") || config.auto_batch_size() || config.global_batch_size() > 0 ||
      config.batch_size() == before.batch_size() || meant == before.global_batch_size())
    return;
  throw AgreedError(
      ExitCode::kBadInput,
      fmt::format(
          "{} holds another run: it has finished with a global batch of {}, but --batch_size {} means "
          "one of {}; choose a new --model_dir",
          config.model_dir(), before.global_batch_size(), config.batch_size(), meant));
}

std::int64_t last_step(const TrainerConfig& config, const SampleOrder& order, const RunState& state) {
  if (config.train_tokens() > 0) {
    const std::int64_t step = step_at_last_token(config.train_tokens(), state);
    return config.train_steps() > 0 ? std::min(step, config.train_steps()) : step;
  }
  if (config.train_steps() > 0) return config.train_steps();
  if (state.epoch() >= config.num_epochs()) return state.step();
  if (order.is_stream()) return kUnknownCount;
  return state.step() + order.steps_left(cursor_of(state)) +
         ((config.num_epochs() - state.epoch() - 1) * order.steps_per_epoch());
}

}  // namespace lockstep

#include "worker/python/script_task.h"

#include <ATen/ops/empty.h>

#include <cmath>

#include "base/json.h"
#include "proto/members.h"
#include "worker/train/monitored_metric.h"

namespace lockstep {
namespace {

// Python reads the samples, so the engine knows only how many there are, and what tells them from others.
class DescribedDataset : public Dataset {
 public:
  explicit DescribedDataset(Script::Data data) : data_(std::move(data)) {}

  std::int64_t size() const override { return data_.size; }
  std::vector<Field> fields() const override { return {}; }
  std::string fingerprint() const override { return data_.fingerprint; }
  void add_contents(Checksum& checksum) const override { checksum.add(data_.contents); }
  void read(SampleKey /*key*/, std::span<std::byte* const> /*places*/) const override {
    throw std::logic_error("Python reads the samples");
  }

 private:
  Script::Data data_;
};

at::Tensor table_of(const std::vector<std::vector<double>>& rows) {
  const at::Tensor table = at::empty({std::ssize(rows), std::ssize(rows.front())}, at::kDouble);
  for (auto* next = table.data_ptr<double>(); const std::vector<double>& row : rows)
    next = std::ranges::copy(row, next).out;
  return table;
}

double loss_scale_of(const Learner& learner, int member) {
  return learner.optimizer.scaled(member, learner.store.weights().new_ones({})).item<double>();
}

// A torch.optim optimizer has a rate of its own, which comes as "lr".
StepRecord with_values(StepRecord record, const StepValues& values) {
  for (std::size_t index = 0; const NamedValues& of_member : values.by_member) {
    StepRecord::Member& member = record.members[index++];
    for (const auto& [name, value] : of_member) {
      const Metric metric{name, value};
      if (name == "loss" || name == "lr") {
        (name == "loss" ? member.loss : member.lr) = metric.number();
      } else {
        member.parts.push_back(metric);
      }
    }
  }
  for (const NamedValues& scores : values.evaluations) record.evaluations.push_back(evaluation_of({scores}));
  record.has_user_values = values.has_user_values;
  return record;
}

}  // namespace

// Python waits for each update, so a step has finished when it is launched. Only the ranks' agreement to go
// on is left to retire(), so that a rank which is lost there costs no step.
class ScriptTask::Steps : public Stepper {
 public:
  Steps(ScriptTask& task, const SampleOrder& order, Cursor start)
      : task_(task), order_(order), next_(start), updates_launched_(updates_begun(task.learners())) {}

  BatchExtent take_batch() override {
    task_.account_ = {.faults = std::vector<Fault>(member_count(task_.context_.config))};
    const Cursor cursor = next_;
    if (!order_.is_stream()) {
      next_ = order_.next(cursor);
      return {cursor, next_, order_.batch_size(cursor), order_.batch_size(cursor)};
    }
    const auto [samples, ends_epoch] = task_.stream_batch_;
    next_ = ends_epoch ? Cursor{cursor.epoch + 1, 0} : Cursor{cursor.epoch, cursor.position + samples};
    return {cursor, next_, samples, samples};
  }

  void launch(const StepRecord& record, ControlFlags flags) override {
    for (int index = 0; index < std::ssize(task_.learners_); ++index) {
      ModuleLearner& learner = task_.learner(index);
      learner.store.adopted().pull();
      if (learner.average && task_.account_.updated.contains(index)) learner.average->update();
    }
    const Account& account = task_.account_;
    launched_ = {with_values(record, account.values), account.faults, flags,
                 account.has_update && account.updated.empty()};
    in_flight_ = 1;
    updates_launched_ = updates_begun(task_.learners());
  }

  StepResult retire() override {
    if (!is_alone_) {
      const auto [flags, ends_run] = task_.script_.end_step(launched_.flags);
      launched_.flags = flags;
      launched_.ends_run = ends_run;
    }
    in_flight_ = 0;
    return launched_;
  }

  void undo_unfinished_steps() override {
    is_alone_ = true;
    if (updates_begun(task_.learners()) != updates_launched_)
      throw failure("the step that was cut short had already updated the weights");
    task_.script_.undo_step();
  }

  std::size_t in_flight() const override { return in_flight_; }
  std::size_t capacity() const override { return 1; }

 private:
  ScriptTask& task_;
  SampleOrder order_;
  Cursor next_;
  std::int64_t updates_launched_;
  StepResult launched_;
  std::size_t in_flight_ = 0;
  bool is_alone_ = false;
};

ScriptTask::ScriptTask(const Context& context, Script script)
    : context_(context), script_(std::move(script)) {
  for (Script::Data& data : script_.describe_data(context.resume->same_samples))
    datasets_.push_back(std::make_unique<DescribedDataset>(std::move(data)));
  for (const ModuleSpec& module : script_.modules) learners_.push_back(ModuleLearner::make(context, module));
  // The run's own settings are those of a single learner.
  if (learners_.size() > 1) script_.states["learners"] = learner_settings();
}

ScriptState ScriptTask::learner_settings() {
  std::map<std::string, std::map<std::string, std::string>> now;
  for (const auto& learner : learners_) now[learner->store.prefix()] = learner->settings();
  const TrainerConfig& config = context_.config.trainer();
  ScriptState state;
  state.save = [now] { return StateDict{{}, dump_json(now)}; };
  state.load = [now, &config](const StateDict& stored) {
    auto before = parse_json(stored.json, "the learners' settings").get<std::remove_const_t<decltype(now)>>();
    for (const auto& [prefix, settings] : now) {
      for (const auto& [flag, text] : before[prefix]) {
        if (!settings.contains(flag) || settings.at(flag) == text ||
            std::ranges::count(config.allow_change(), flag) > 0)
          continue;
        throw bad_input(
            "{} holds another run: {}{} is {} but was {}; choose a new --model_dir, or pass --allow_change "
            "{}",
            config.model_dir(), prefix, flag, settings.at(flag), text, flag);
      }
    }
  };
  return state;
}

std::vector<Learner*> ScriptTask::learners() {
  std::vector<Learner*> all;
  std::ranges::transform(learners_, std::back_inserter(all),
                         [](const auto& learner) { return learner.get(); });
  return all;
}

Statefuls ScriptTask::statefuls() {
  Statefuls all;
  for (auto& [name, state] : script_.states) all[name] = &state;
  return all;
}

std::unique_ptr<Stepper> ScriptTask::make_stepper(const SampleOrder& order, Cursor start) {
  return std::make_unique<Steps>(*this, order, start);
}

void ScriptTask::begin_slice(const std::vector<int>& indices) const {
  context_.rank.activity.enter(Phase::kForward);
  for (const int index : indices) learner(index).reducer->begin_slice();
}

void ScriptTask::backward(int first, const at::Tensor& loss, int member, bool is_last) const {
  context_.rank.activity.enter(Phase::kBackward);
  learner(first).reducer->backward(learner(first).optimizer.scaled(member, loss), member, is_last);
  context_.rank.activity.enter(Phase::kForward);
}

// The losses and the control flags travel with the ranks' rendezvous, and not with the gradients.
void ScriptTask::end_slice(const std::vector<int>& indices, std::int64_t slice) const {
  for (const int index : indices) {
    Reducer& reducer = *learner(index).reducer;
    reducer.end_slice({slice, {}, 0, learner(index).store.weights().new_zeros({kControlWords})});
    reducer.add_slices({slice, 1});
  }
}

std::vector<std::vector<StepStatus>> ScriptTask::update(const std::vector<int>& indices,
                                                        const std::vector<std::vector<double>>& losses,
                                                        const std::vector<double>& factors) {
  const bool scales_losses = context_.config.runtime().mixed_precision_dtype() == "float16";
  for (const int index : indices) {
    for (int member = 0; member < std::ssize(factors); ++member) {
      const double rescaled =
          scales_losses && index != indices.front()
              ? loss_scale_of(learner(index), member) / loss_scale_of(learner(indices.front()), member)
              : 1;
      learner(index).scale_gradients(member, factors[member] * rescaled);
    }
  }
  const bool lacks_labels = std::ranges::count(factors, 0) > 0;
  const at::Tensor labelled =
      lacks_labels ? table_of({factors})[0].ne(0).to(context_.rank.device.where()) : at::Tensor();
  std::vector<std::vector<StepStatus>> statuses;
  for (const int index : indices) {
    statuses.push_back(learner(index).update(table_of(losses), labelled));
    for (std::size_t member = 0; const StepStatus& status : statuses.back()) {
      if (Fault& fault = account_.faults[member++]; status.fault > fault.kind)
        fault = {status.fault, context_.slices().rank_of(status.blamed_rank)};
      if (!status.unlabelled) account_.updated.insert(index);
    }
  }
  account_.has_update = true;
  return statuses;
}

std::optional<Evaluations> ScriptTask::evaluate_samples(std::int64_t samples, bool is_trial) {
  const auto by_member = script_.evaluate(samples, is_trial);
  if (!by_member) return std::nullopt;
  Evaluations evaluations;
  std::ranges::transform(*by_member, std::back_inserter(evaluations), evaluation_of);
  return evaluations;
}

Evaluation evaluation_of(const Script::Scores& scores) {
  Evaluation evaluation{.summary = "test", .score = NAN};
  for (const auto& [name, value] : scores.values) {
    const Metric& metric = evaluation.metrics.emplace_back(name, value, goal_of_metric(name));
    if (std::holds_alternative<double>(value))
      evaluation.summary += fmt::format("  {} {:.5g}", name, metric.number());
    if (name == "accuracy" && !scores.main.empty()) evaluation.accuracy = metric.number();
  }
  if (!scores.main.empty()) evaluation.rank_by(scores.main);
  return evaluation;
}

}  // namespace lockstep

#include <fmt/ranges.h>

#include <algorithm>
#include <list>

#include "base/log.h"
#include "base/text.h"
#include "loader/download.h"
#include "loader/formats/splits.h"
#include "loader/task_mixture.h"
#include "proto/layers.h"
#include "worker/graph/builder.h"
#include "worker/step/graph_learner.h"
#include "worker/tasks/input.h"
#include "worker/tasks/measures.h"
#include "worker/tasks/tasks.h"

namespace lockstep {
namespace {

constexpr std::size_t kSums = 3;  // Each task sums its count, its loss and its correct answers.

std::vector<std::string> task_entries(const TaskConfig& task) {
  if (!task.tasks().empty()) return {task.tasks().begin(), task.tasks().end()};
  if (task.fake_data()) return {"first", "second"};
  require_data(data_path(task));
  std::vector<std::string> folders;
  if (fs::is_directory(data_path(task))) folders = list_folder(data_path(task)).folders;
  if (folders.empty() ||
      std::ranges::any_of(folders, [](const std::string& name) { return part_named(name).has_value(); }))
    throw bad_input("{} must hold a folder for each task; or name them with --tasks",
                    data_path(task).string());
  return folders;
}

// Returns the run's configuration, pointed at one task's data.
Config config_for(Config config, const std::string& name, const std::string& path) {
  TaskConfig& task = *config.mutable_task();
  const bool published = std::ranges::count(published_sets(), name, &PublishedSet::name) > 0;
  fs::path base = task.tasks().empty() ? data_path(task) : fs::path(task.datadir());
  if (base.empty() && path == name) base = "data";
  task.set_datadir((base / path).string());
  task.set_dataset(published ? name : "demo");
  task.set_download(task.download() && published);
  config.mutable_runtime()->set_device_data("false");  // A batch mixes the images of several tasks.
  return config;
}

struct Subtask {
  Subtask(const Context& run, const std::string& entry)
      : name(entry.substr(0, entry.find('='))),
        resume{.keeps_guesses = run.read_options().keeps_guesses},
        config(config_for(run.config, name, entry.substr(entry.find('=') + 1))),
        context{config, run.registry, run.rank, nullptr, &resume},
        input(context, TargetUse::kClasses) {}

  std::string name;
  ResumeInfo resume;
  Config config;
  Context context;
  Input input;
};

std::list<Subtask> open_tasks(const Context& context) {
  std::list<Subtask> tasks;
  for (const std::string& entry : task_entries(context.config.task())) {
    log::info("task {}:", entry);
    const Subtask& added = tasks.emplace_back(context, entry);
    context.summary->settings.merge(added.context.summary->settings);
    if (added.input.multi_label())
      throw bad_input("task '{}' must have one class for each sample", added.name);
    if (added.name.empty() || added.name.find('/') != std::string::npos ||
        std::ranges::count(tasks, added.name, &Subtask::name) > 1)
      throw bad_input("--tasks: '{}' needs a name of its own, as in digits=path/to/mnist", entry);
    const auto& inputs = added.input.inputs();
    if (inputs.size() != 1 || added.input.takes_images() != tasks.front().input.takes_images() ||
        added.input.datasets().begin()->second->fields() !=
            tasks.front().input.datasets().begin()->second->fields())
      throw bad_input("task '{}' must have one input, of the same kind and shape as '{}'", added.name,
                      tasks.front().name);
  }
  const auto downloads = [](const Subtask& task) { return task.config.task().download(); };
  if (context.config.task().download() && std::ranges::none_of(tasks, downloads))
    context.read_options().ambiguous(
        bad_input("--download has no effect, since no task is named after a published set"));
  return tasks;
}

// The backbone's last layer gives `width` features, and each head reads them after a ReLU.
Model with_heads(const Context& context, const std::list<Subtask>& tasks) {
  const TaskConfig& task = context.config.task();
  Model model = context.registry.make_model({task, tasks.front().input.inputs()[0].shape, task.width()}, "");
  for (const bool training : {true, false}) {
    Builder net(model, training);
    std::vector<Value>& outputs = (training ? model.training : model.evaluation).outputs;
    const Value features = net.op("aten::relu", {std::exchange(outputs, {})[0]});
    for (const Subtask& each : tasks)
      outputs.push_back(net["heads"][each.name].linear(features, task.width(), each.input.classes()));
  }
  return model;
}

TaskSampler sampler_for(const Config& config, std::size_t tasks) {
  const TaskConfig& task = config.task();
  std::vector<double> weights(task.task_weights().begin(), task.task_weights().end());
  if (weights.empty()) weights.assign(tasks, 1);
  if (weights.size() != tasks)
    throw bad_input("--task_weights has {}, for {}", count_of(std::ssize(weights), "value"),
                    count_of(static_cast<std::int64_t>(tasks), "task"));
  return {config.trainer().seed(), weights, task.task_sampler() == "annealed" ? task.anneal_epochs() : 0};
}

class Multitask : public Task {
 public:
  explicit Multitask(const Context& context)
      : joint_(context.config.task().task_sampler() == "joint"),
        tasks_(open_tasks(context)),
        sampler_(sampler_for(context.config, tasks_.size())),
        learner_(with_heads(context, tasks_), learner_setup(context)),
        real_(context.weight_type()) {
    for (const auto& [split, unused] : tasks_.front().input.datasets()) {
      TaskSets sets;
      for (const Subtask& each : tasks_) sets.push_back(each.input.datasets().at(split));
      datasets_[split] = split == Split::kEval ? back_to_back(sets)
                         : joint_              ? zipped(sets)
                                               : interleaved(sets, sampler_);
      input_name_ = sets.front()->fields().front().name;
    }
  }

  const Dataset& dataset(Split split) const override { return *datasets_.at(split); }
  std::vector<Learner*> learners() override { return {&learner_}; }
  bool can_replay() const override { return joint_; }
  bool is_thread_safe() const override { return true; }

  // A head whose task is not in the step gets no gradient, and so no update.
  void train(Step& step) override {
    step.update(learner_, [&](const Batch& batch, int chunk) {
      std::vector<LossTerms> losses;
      for (std::size_t part = 0; part < (joint_ ? tasks_.size() : 1); ++part) {
        const std::size_t task = joint_ ? part : sampler_(step.cursor());
        const double count = static_cast<double>(step.global_size()) / (joint_ ? sampler_.weights[task] : 1);
        const at::Tensor& labels = batch.field(mixed_name(part, kTargetField));
        const auto members =
            learner_.train(chunk, inputs_of(batch.field(mixed_name(part, input_name_)), Split::kTrain));
        losses.resize(members.size());
        for (std::size_t i = 0; i < members.size(); ++i)
          losses[i].push_back({summed_cross_entropy(upcast(members[i][task]), labels), count});
      }
      return losses;
    });
  }

  at::Tensor evaluate(const Batch& batch, Split split) override {
    const at::Tensor& inputs = batch.field(input_name_);
    const at::Tensor& targets = batch.field(kTargetField);
    const at::Tensor& task_numbers = batch.field(kTaskField);
    Tensors sums;
    for (int chunk = 0; chunk < learner_.store.vmap_chunks(); ++chunk) {
      for (const Tensors& heads : learner_.evaluate(chunk, inputs_of(inputs, split))) {
        for (std::int64_t task = 0; const at::Tensor& logits : heads) {
          const at::Tensor labels = targets.masked_fill(task_numbers.ne(task++), kNoTarget);
          sums.insert(sums.end(), {labels.ne(kNoTarget).sum(), summed_cross_entropy(upcast(logits), labels),
                                   logits.argmax(1).eq(labels).sum()});
        }
      }
    }
    return joined(sums);
  }
  std::size_t evaluation_sums() const override { return kSums * tasks_.size(); }

  // The plain loss and accuracy are means over the tasks, so that a large one does not hide a small one.
  Evaluation summarise(std::span<const double> sums) const override {
    Evaluation each_task;
    double samples = 0;
    double loss = 0;
    double accuracy = 0;
    for (const Subtask& task : tasks_) {
      const auto totals = std::exchange(sums, sums.subspan(kSums));
      each_task.metrics.insert(each_task.metrics.end(),
                               {{task.name + "/loss", totals[1] / totals[0], Goal::kLower},
                                {task.name + "/count", static_cast<std::int64_t>(totals[0])},
                                {task.name + "/accuracy", 100 * totals[2] / totals[0], Goal::kHigher}});
      each_task.summary += fmt::format("  {} {:.2f}%", task.name, 100 * totals[2] / totals[0]);
      samples += totals[0];
      loss += totals[1] / totals[0] / static_cast<double>(tasks_.size());
      accuracy += 100 * totals[2] / totals[0] / static_cast<double>(tasks_.size());
    }
    Evaluation all = evaluation_of_loss(loss * samples, samples);
    all.metrics.push_back({"accuracy", accuracy, Goal::kHigher});
    all.metrics.insert(all.metrics.end(), each_task.metrics.begin(), each_task.metrics.end());
    all.summary += each_task.summary;
    all.accuracy = accuracy;
    all.rank_by("accuracy");
    return all;
  }

  std::vector<Example> examples(std::int64_t count) const override {
    std::vector<Example> all;
    for (const Subtask& task : tasks_) {
      for (Example& example : task.input.examples(divide_up(count, std::ssize(tasks_)))) {
        example.label = task.name + ": " + example.label;
        all.push_back(std::move(example));
      }
    }
    return all;
  }

  Assets assets() const override {
    Assets files;
    for (const Subtask& task : tasks_) {
      if (!task.input.class_names().empty())
        files["classes-" + task.name + ".txt"] =
            fmt::format("{}\n", fmt::join(task.input.class_names(), "\n"));
    }
    return files;
  }

 private:
  Tensors inputs_of(const at::Tensor& field, Split split) const {
    const at::Tensor input =
        tasks_.front().input.prepare({field}, split, learner_.store.channels_last()).inputs[0];
    return {(input.dim() == 1 ? input.unsqueeze(1) : input).to(real_)};
  }

  bool joint_;
  std::list<Subtask> tasks_;  // Each subtask refers to itself, so none may move.
  TaskSampler sampler_;
  GraphLearner learner_;
  at::ScalarType real_;
  Datasets datasets_;
  std::string input_name_;
};

}  // namespace

std::unique_ptr<Task> make_multitask(const Context& context) { return std::make_unique<Multitask>(context); }

}  // namespace lockstep

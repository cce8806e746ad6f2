#include "worker/train/run.h"

#include <algorithm>
#include <array>

#include "base/log.h"
#include "base/names.h"
#include "collectives/exchange.h"
#include "proto/effects.h"
#include "proto/validate.h"
#include "worker/import/adapters.h"
#include "worker/import/import.h"
#include "worker/train/agreement.h"

namespace lockstep {
namespace {

std::optional<Model> import_if_named(const Config& config) {
  const TaskConfig& task = config.task();
  Model model = names_a_file(task.model()) ? import_model(task.model()) : Model();
  if (!task.lora_alpha().empty())
    set_lora_alphas(model, {task.lora_alpha().begin(), task.lora_alpha().end()});
  if (!names_a_file(task.model())) return std::nullopt;
  if (!config.trainer().init_seed().empty()) redraw_adapters(model);
  return model;
}

// An imported model knows the size of its images, clips or texts.
void adopt_input_shape(Configuration& configuration, const Signature& model) {
  TaskConfig& task = *configuration.values.mutable_task();
  Shape shape = model.inputs[0].shape;
  const bool reads_text = task.kind() == "transformer" || task.kind() == "bert";
  if (reads_text && shape.size() == 1 && shape[0] > 0 && !configuration.given("sequence_length"))
    task.set_sequence_length(shape[0]);
  if (task.kind() == "video" && shape.size() == 4) shape.erase(shape.begin() + 1);
  if (shape.size() != 3 || (shape[0] != 1 && shape[0] != 3)) return;
  if (!configuration.given("channels")) task.set_channels(shape[0]);
  if (!configuration.given("image_size") && shape[1] > 0 && shape[1] == shape[2])
    task.set_image_size(shape[1]);
}

// A model that is stored in 16 bits computes in them, as it would in PyTorch, unless that would be slower. A
// resume keeps the run's choice, even for the float32 model that an earlier call of fit has handed back.
void adopt_precision(Configuration& configuration, const Signature& model, const Job& job) {
  RuntimeConfig& runtime = *configuration.values.mutable_runtime();
  const bool is_chosen =
      configuration.given("mixed_precision_dtype") || runtime.mixed_precision_dtype() != "none";
  if (is_chosen || runtime.dtype() != "float32") return;
  if (const std::string& resumed = configuration.resume.mixed_precision; !resumed.empty())
    return runtime.set_mixed_precision_dtype(resumed);
  if (!model.stored_type.ends_with("16")) return;
  const bool is_fast = job.fast_types.contains(model.stored_type);
  if (is_fast) runtime.set_mixed_precision_dtype(model.stored_type);
  log::info("the model is stored in {}, and computes in {} (--mixed_precision_dtype)", model.stored_type,
            is_fast ? "that type" : "float32, which is faster on this device");
}

Configuration completed(Configuration configuration, const std::optional<Model>& imported, const Job& job) {
  if (imported && imported->signature) {
    adopt_input_shape(configuration, *imported->signature);
    adopt_precision(configuration, *imported->signature, job);
  }
  const Config& config = configuration.values;
  const bool all_given = !config.task().init_checkpoint().empty() && config.task().init_exclude().empty();
  if (all_given && !config.trainer().init_seed().empty())
    throw bad_input("--init_seed has no effect, since all first weights come from a file");
  return configuration;
}

std::unique_ptr<Task> make_task(const Context& context) {
  if (context.config.runtime().engine() != "eager")
    return find_named(context.registry.tasks, "task", context.config.task().kind()).make(context);
  if (!context.registry.make_python_task)
    throw bad_input("--engine eager needs Python; use lockstep.fit or lockstep.Job");
  return context.registry.make_python_task(context);
}

// Only the user can know that a target of several numbers does not say where something is.
void check_unasked_augmentation(const Configuration& configuration, const ReadOptions& read_options) {
  const std::array names{"augment", "crop_padding", "flip", "random_resized_crop", "trivial_augment"};
  if (!read_options.summary->may_leave_coordinates ||
      std::ranges::any_of(names, [&](const char* name) { return configuration.given(name); }))
    return;
  read_options.ambiguous(bad_input(
      "the preset shifts or mirrors the images, but would not move targets that are coordinates; pass "
      "--augment=false, or --augment if they are something else"));
}

}  // namespace

Run::Run(Configuration configuration, const Job& job)
    : job_(job),
      imported_(import_if_named(configuration.values)),
      configuration_(completed(std::move(configuration), imported_, job)),
      context_{configuration_.values, job.registry, job.rank, imported_ ? &*imported_ : nullptr,
               &configuration_.resume},
      task_(make_task(context_)),
      monitored_(context_.config.trainer(), *task_),
      state_(context_, *task_),
      saver_(context_, *task_, state_) {
  const ReadOptions read_options = context_.read_options();
  const DataSummary& data = *context_.summary;
  for (const Error& error : find_settings_without_effect(
           configuration_, data.settings, data.origins.empty() ? "" : data.origins.begin()->second))
    read_options.ambiguous(error);
  check_unasked_augmentation(configuration_, read_options);
}

void Run::load(const std::optional<Checkpoint>& checkpoint) {
  context_.rank.activity.enter(Phase::kCheckpoint);
  saver_.forget_weights(checkpoint);
  state_.load(checkpoint);
}

void Run::set_micro_batch(std::int64_t batch_size, std::int64_t accumulation_steps) {
  configuration_.values.mutable_trainer()->set_batch_size(batch_size);
  configuration_.values.mutable_trainer()->set_accumulation_steps(accumulation_steps);
}

std::unique_ptr<Run> open_run(Configuration configuration, const Job& job) {
  Communicator& host = job.rank.host;
  job.rank.activity.enter(Phase::kStarting);
  std::unique_ptr<Run> run;
  together(host, [&] { run = std::make_unique<Run>(std::move(configuration), job); });
  const Context& context = run->context();
  if (context.imported != nullptr)
    check_same_on_all_ranks(host, "a model with checksum " + context.model_fingerprint());
  if (context.mode().reads_evaluation_data())
    check_same_on_all_ranks(host, "evaluation data of " + fingerprint_of(run->task().dataset(Split::kEval)));
  if ((context.mode().reads_training_data && run->task().dataset(Split::kTrain).shapes_vary()) ||
      (context.mode().reads_evaluation_data() && run->task().dataset(Split::kEval).shapes_vary()))
    context.rank.device.expect_varying_shapes(run->configuration().chosen(find_setting("cudnn_autotune")));
  return run;
}

}  // namespace lockstep

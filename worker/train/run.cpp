#include "worker/train/run.h"

#include <thread>

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "proto/job.h"
#include "proto/members.h"
#include "proto/run_folder.h"
#include "proto/validate.h"
#include "worker/import/import.h"
#include "worker/modes/bench_data.h"
#include "worker/train/best_export.h"
#include "worker/train/evaluation.h"
#include "worker/train/loop.h"
#include "worker/train/monitored_metric.h"
#include "worker/train/plan.h"

namespace lockstep {
namespace {

// A trainer that was just killed may take a moment to let go of the run folder.
constexpr Seconds kLockPatience{3};
// Weights, two copies of the gradients, three of optimizer state, an average, and a checkpoint's copies.
constexpr std::int64_t kCopiesOfTheWeights = 12;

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

void refuse_single_value_batch_norm(const Context& context, Task& task, const SampleOrder& order,
                                    Cursor start) {
  const bool pooled = context.config.runtime().sync_batchnorm();
  if (!has_single_sample_pass(context.config.trainer(), order, start, context.host.size(), pooled)) return;
  const Probe probe = probe_model(context, task);
  on_first_rank(context.host, [&] {
    if (!probe.single_value_batch_norm) return;
    throw bad_input(
        "a batch would give BatchNorm '{}' one value per channel; use --drop_last{} or another batch size",
        *probe.single_value_batch_norm, pooled ? "" : ", --sync_batchnorm");
  });
}

void log_plan(const Context& context, Task& task, const std::string& resources) {
  const TrainerConfig& trainer = context.config.trainer();
  const Learner& learner = *task.learners().front();
  log::info("{} on {} samples; {} over {}{}; rank 0 has {}", context.config.task().model(),
            task.dataset(Split::kTrain).size(), count_of(context.host.size(), "rank"), context.peers.name(),
            learner.reducer.buckets().sharded() ? ", each updating a slice" : "", resources);
  log::info("global batch {} in {} per rank; {} at a rate of {:g}; run folder {}",
            trainer.global_batch_size(), count_of(trainer.accumulation_steps(), "accumulation step"),
            trainer.optimizer(), fmt::join(trainer.lr(), ", "), trainer.model_dir());
  if (const int members = learner.replica.members(); members > 1)
    log::info("an array of {} members, {}", members,
              learner.replica.vmap_chunks() == 1 ? "fused" : "run in turn on each batch");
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

// After a restart that moved rank 0, an empty run folder is not a new run but the wrong disk.
void refuse_to_start_afresh(const fs::path& folder) {
  const auto earlier = environment_value(kEarlierFirstHostVariable);
  if (!earlier || fs::exists(RunFolder{folder}.params())) return;
  throw bad_input(
      "rank 0 has moved from {} to {}, where {} is empty; going on without its host needs a shared run "
      "folder",
      *earlier, host_name(), folder.string());
}

}  // namespace

void check_same_on_all_ranks(Communicator& host, const std::string& own) {
  const auto odd = odd_one_out(host, own);
  if (!odd) return;
  const auto theirs = split(odd->text, "\n");
  const auto usual = split(odd->usual_text, "\n");
  const auto [their_line, usual_line] = std::ranges::mismatch(theirs, usual);
  const auto shown = [](auto line, const auto& lines) { return line == lines.end() ? "nothing" : *line; };
  throw AgreedError(ExitCode::kBadInput,
                    fmt::format("rank {} on {} has {}, but rank {} has {}", odd->rank, odd->host,
                                shown(their_line, theirs), odd->usual_rank, shown(usual_line, usual)));
}

Run::Run(Configuration configuration, const Context& job, Requests& requests, std::string resources)
    : configuration_(std::move(configuration)),
      requests_(requests),
      resources_(std::move(resources)),
      context_{
          configuration_.values, job.registry, job.activity, job.device, job.host, job.peers, job.cores} {}

Run::~Run() = default;

void Run::import() {
  const Config& config = configuration_.values;
  if (names_a_file(config.task().model()))
    context_.imported = &imported_.emplace(import_model(config.task().model()));
  if (const Signature* signature = context_.signature()) adopt_input_shape(configuration_, *signature);
  const bool all_given =
      imported_ || (!config.task().init_checkpoint().empty() && config.task().init_exclude().empty());
  if (all_given && !config.trainer().init_seed().empty())
    throw bad_input("--init_seed has no effect, since all first weights come from a file");
}

void Run::open_task() {
  const Config& config = configuration_.values;
  context_.activity.enter(Phase::kStarting);
  together(context_.host, [&] {
    import();
    task_ = find_named(context_.registry.tasks, "task", config.task().kind()).make(context_);
    [[maybe_unused]] const MonitoredMetric checked(config.trainer(), *task_);
  });
  if (imported_)
    check_same_on_all_ranks(context_.host, "a model with checksum " + context_.model_fingerprint());
  state_ = std::make_unique<ReplicatedState>(context_, *task_);
  if (reads_evaluation_data(config.trainer()))
    check_same_on_all_ranks(context_.host,
                            "evaluation data of " + fingerprint_of(task_->dataset(Split::kEval)));
}

ExitCode Run::train(const TrainOptions& options) {
  open_task();
  const Config& config = configuration_.values;
  const TrainerConfig& trainer = config.trainer();
  const fs::path folder = trainer.model_dir();
  Communicator& host = context_.host;
  const Dataset& dataset = task_->dataset(Split::kTrain);
  const std::string fingerprint = fingerprint_of(dataset);
  check_same_on_all_ranks(host, "training data of " + fingerprint);

  on_first_rank(host, [&] {
    if (fs::exists(RunFolder{folder}.search()))
      throw bad_input("{} holds a search; choose a new --model_dir", folder.string());
    folder_lock_ = lock_run_folder(folder, options.is_part);
  });
  const std::optional<Manifest> stored = state_->find_checkpoint();
  const RunState start = stored ? stored->state() : RunState();
  SampleOrder order{};
  together(host, [&] {
    resolve_batches(configuration_, stored, host.size());
    order = training_order(config, dataset);
    const bool decays =
        trainer.lr_scheduler_type() == "cosine" || trainer.lr_scheduler_type() == "polynomial";
    if (decays && trainer.decay_steps() == 0)
      configuration_.values.mutable_trainer()->set_decay_steps(options.schedule_epochs *
                                                               order.steps_per_epoch());
    if (stored) refuse_changes(config, context_.model_fingerprint(), *stored, About::TRAINING);
    if (stored) refuse_other_data(config, *stored, fingerprint);
    loop_ = std::make_unique<TrainingLoop>(context_, *task_, *state_, requests_, order, start, fingerprint);
  });
  if (loop_->finished()) {
    log::info("{} is already finished; raise {} to go on", trainer.model_dir(),
              out_of_patience(trainer, loop_->state()) ? "--early_stopping_patience"
                                                       : "--num_epochs or --train_steps");
    return loop_->conclude();
  }
  stored ? state_->load_found() : state_->load_first();
  refuse_single_value_batch_norm(context_, *task_, order, order.usable(cursor_of(start)));

  on_first_rank(host, [&] {
    const CheckpointStore store(folder);
    store.tidy(start.step());
    if (start.finished()) store.reopen(start.step());
    if (!stored) forget_best(config);
    write_atomically(RunFolder{folder}.params(), to_yaml(config));
    if (options.on_start) options.on_start();
  });
  log_plan(context_, *task_, resources_);
  if (stored)
    log::info("resuming from step {}, saved by {}", start.step(), count_of(stored->ranks(), "rank"));
  return loop_->run();
}

const RunState& Run::state() const { return loop_->state(); }

std::int64_t Run::bytes_per_member() {
  open_task();
  together(context_.host, [&] { resolve_batches(configuration_, std::nullopt, context_.host.size()); });
  state_->load_first();
  // Forward's results, and as much again for their gradients. Members that run in turn reuse that memory, but
  // this keeps a search's arrays the same with and without fusion.
  std::int64_t bytes =
      2 * probe_model(context_, *task_).bytes_per_sample * context_.config.trainer().batch_size();
  for (const Learner* learner : task_->learners()) {
    for (const at::Tensor& buffer : learner->replica.flat_buffers())
      bytes += kCopiesOfTheWeights * static_cast<std::int64_t>(buffer.nbytes());
  }
  return bytes;
}

ExitCode Run::time_loader() {
  open_task();
  const Dataset& dataset = task_->dataset(Split::kTrain);
  SampleOrder order{};
  together(context_.host, [&] {
    resolve_batches(configuration_, std::nullopt, context_.host.size());
    order = training_order(context_.config, dataset);
  });
  return time_batches(context_, dataset, order, requests_);
}

Descriptor lock_run_folder(const fs::path& folder, bool is_part) {
  if (fs::exists(folder) && !fs::is_directory(folder))
    throw bad_input("--model_dir: {} is a file", folder.string());
  if (!is_part) refuse_to_start_afresh(folder);
  make_folder(folder);
  for (const auto began = Clock::now();;) {
    if (Descriptor lock = try_lock(RunFolder{folder}.lock())) return lock;
    if (since(began) > kLockPatience) {
      // A file server keeps a lost host's lock for a while, so there another restart may succeed.
      throw Error(environment_value(kEarlierFirstHostVariable) ? ExitCode::kRankLost : ExitCode::kBadInput,
                  fmt::format("another trainer is using {}; stop it, or choose another --model_dir",
                              folder.string()));
    }
    std::this_thread::sleep_for(kLockPatience / 100);
  }
}

}  // namespace lockstep

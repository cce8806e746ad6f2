#include "worker/train/session.h"

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "worker/device/seat.h"
#include "worker/train/evaluation.h"
#include "worker/train/loop.h"
#include "worker/train/plan.h"

namespace lockstep {
namespace {

SampleOrder training_order(const Config& config, const Dataset& dataset) {
  const SampleOrder order{dataset.size(), config.trainer().global_batch_size(), config.trainer().seed(),
                          config.task().shuffle(), config.task().drop_last()};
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
  if (const auto module = single_value_batch_norm(context, task)) {
    throw bad_input(
        "a batch would give BatchNorm '{}' one value per channel; use --drop_last{} or another batch size",
        *module, pooled ? "" : ", --sync_batchnorm");
  }
}

std::string fingerprint_of(const Dataset& dataset) {
  return fmt::format("{} samples with checksum {}", dataset.size(), dataset.fingerprint());
}

}  // namespace

// In order of dependence, so that each is destroyed before what it uses.
struct Session::Parts {
  Descriptor run_folder_lock;
  Seat seat;
  std::unique_ptr<Communicator> device_peers;
  std::unique_ptr<Context> context;
  std::unique_ptr<Task> task;
  std::unique_ptr<ReplicatedState> state;
  std::unique_ptr<TrainingLoop> loop;
};

Session::Session(Configuration configuration, const Registry& registry, const World& world,
                 Communicator& host, Activity& activity, Requests& requests)
    : configuration_(std::move(configuration)),
      registry_(registry),
      world_(world),
      host_(host),
      activity_(activity),
      requests_(requests),
      parts_(std::make_unique<Parts>()) {}

Session::~Session() = default;

ExitCode Session::run() {
  const Config& config = configuration_.values;
  Parts& parts = *parts_;
  parts.seat = take_seat(config.runtime(), registry_, world_, host_);
  parts.device_peers = parts.seat.device->connect(host_, host_.deadline());
  Communicator& peers = parts.device_peers ? *parts.device_peers : host_;
  parts.context = std::make_unique<Context>(config, registry_, activity_, *parts.seat.device, host_, peers,
                                            parts.seat.cores);
  together(host_, [&] {
    parts.task = find_named(registry_.tasks, "task", config.task().kind()).make(*parts.context);
  });
  parts.state = std::make_unique<ReplicatedState>(*parts.context, parts.task->learners());
  return config.trainer().mode() == "eval" ? evaluate_only() : train();
}

ExitCode Session::train() {
  const Config& config = configuration_.values;
  const TrainerConfig& trainer = config.trainer();
  Parts& parts = *parts_;
  const Dataset& dataset = parts.task->dataset(Split::kTrain);
  const std::string fingerprint = fingerprint_of(dataset);

  on_first_rank(host_, [&] { lock_run_folder(); });
  const std::optional<Manifest> stored = parts.state->find_checkpoint();
  const RunState start = stored ? stored->state() : RunState();
  together(host_, [&] {
    resolve_batches(configuration_, stored, host_.size());
    if (stored) refuse_changes(config, *stored, About::TRAINING);
    if (stored) refuse_other_data(config, *stored, fingerprint);
    const SampleOrder order = training_order(config, dataset);
    parts.loop = std::make_unique<TrainingLoop>(*parts.context, *parts.task, *parts.state, requests_, order,
                                                start, fingerprint);
  });
  if (parts.loop->finished()) {
    log::info("{} is already finished; raise --num_epochs or --train_steps to go on", trainer.model_dir());
    return parts.loop->conclude();
  }
  on_first_rank(host_, [&] {
    const SampleOrder order = training_order(config, dataset);
    refuse_single_value_batch_norm(*parts.context, *parts.task, order, order.usable(cursor_of(start)));
  });
  stored ? parts.state->load_found() : parts.state->load_first();

  on_first_rank(host_, [&] {
    CheckpointStore(trainer.model_dir()).tidy(start.step());
    describe_run_folder();
  });
  log::info("{} on {} samples; {} over {}; rank 0 has {}", config.task().model(), dataset.size(),
            count_of(host_.size(), "rank"), parts.context->peers.name(), parts.seat.description);
  log::info("global batch {} in {} per rank; {} at a rate of {:g}; run folder {}",
            trainer.global_batch_size(), count_of(trainer.accumulation_steps(), "accumulation step"),
            trainer.optimizer(), trainer.lr(0), trainer.model_dir());
  if (stored)
    log::info("resuming from step {}, saved by {}", start.step(), count_of(stored->ranks(), "rank"));
  return parts.loop->run();
}

ExitCode Session::evaluate_only() {
  const Config& config = configuration_.values;
  Parts& parts = *parts_;
  const std::string& given = config.task().init_checkpoint();
  std::optional<Manifest> stored = parts.state->find_checkpoint();
  together(host_, [&] {
    // A fine-tuning run's own command names the weights that it began with, and means those it has now.
    if (stored && !given.empty() && stored_config(*stored).task().init_checkpoint() != given) stored.reset();
    if (stored) refuse_changes(config, *stored, About::MODEL);
    if (!stored && given.empty())
      throw bad_input("{} has no checkpoint to evaluate; see --model_dir and --init_checkpoint",
                      config.trainer().model_dir());
  });
  stored ? parts.state->load_found() : parts.state->load_first();
  const std::int64_t step = stored ? stored->state().step() : 0;
  activity_.set_step(step);
  log::info("evaluating {} on {}; rank 0 has {}",
            stored ? fmt::format("step {} of {}", step, config.trainer().model_dir()) : given,
            count_of(host_.size(), "rank"), parts.seat.description);

  const std::optional<Evaluation> result = evaluate(*parts.context, *parts.task, requests_);
  if (!result) {
    log::info("stopped on request");
    return ExitCode::kStopped;
  }
  on_first_rank(host_, [&] { Reporter(config.trainer(), std::nullopt, {}).evaluated(step, *result); });
  return judge_accuracy(*parts.context, result->accuracy.value_or(0));
}

void Session::lock_run_folder() {
  const fs::path folder = configuration_.values.trainer().model_dir();
  if (fs::exists(folder) && !fs::is_directory(folder))
    throw bad_input("--model_dir: {} is a file", folder.string());
  make_folder(folder);
  parts_->run_folder_lock = try_lock(folder / ".lock");
  if (!parts_->run_folder_lock)
    throw bad_input("another trainer is using {}; stop it, or choose another --model_dir", folder.string());
}

void Session::describe_run_folder() const {
  const fs::path folder = configuration_.values.trainer().model_dir();
  make_folder(folder / "logs");
  log::copy_to(folder / "logs" / "trainer.log");
  write_atomically(folder / "params.yaml", to_yaml(configuration_.values));
}

void Session::close() {
  parts_->loop.reset();  // NCCL can't end while a CUDA graph refers to it
  if (parts_->device_peers) parts_->device_peers->close();
  // mpirun ends all ranks when one exits with an error, so none may leave before rank 0 has had its say.
  any_rank(host_, false);
}

}  // namespace lockstep

#include "worker/train/session.h"

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "worker/control/watchdog.h"
#include "worker/device/seat.h"
#include "worker/train/doctor.h"
#include "worker/train/evaluation.h"
#include "worker/train/loop.h"
#include "worker/train/plan.h"

namespace lockstep {
namespace {

// A trainer that was just killed may take a moment to let go of the run folder.
constexpr Seconds kLockPatience{3};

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

// Each line is one thing that all ranks must share.
void refuse_dissent(Communicator& host, const std::string& own) {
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

// After a restart that moved rank 0, an empty run folder is not a new run but the wrong disk.
void refuse_to_start_afresh(const fs::path& folder) {
  const auto earlier = environment_value(kEarlierFirstHostVariable);
  if (!earlier || fs::exists(folder / "params.yaml")) return;
  throw bad_input(
      "rank 0 has moved from {} to {}, where {} is empty; going on without its host needs a shared run "
      "folder",
      *earlier, host_name(), folder.string());
}

}  // namespace

// In order of dependence, so that each is destroyed before what it uses.
struct Session::Parts {
  Descriptor run_folder_lock;
  Seat seat;
  std::unique_ptr<Endpoint> endpoint;
  std::unique_ptr<Watchdog> watchdog;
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
  refuse_disagreement();
  parts.seat = take_seat(config.runtime(), registry_, world_, host_);
  parts.endpoint = std::make_unique<Endpoint>(config.runtime(), host_, world_.local_rank(),
                                              parts.seat.device->where().str(), activity_, requests_);
  parts.watchdog = std::make_unique<Watchdog>(config.runtime(), host_.rank(), *parts.endpoint, activity_);
  parts.device_peers = parts.seat.device->connect(host_, host_.deadline());

  parts.context =
      std::make_unique<Context>(config, registry_, activity_, *parts.seat.device, host_,
                                parts.device_peers ? *parts.device_peers : host_, parts.seat.cores);
  if (config.trainer().mode() == "doctor") return examine_hosts(*parts.context, parts.seat.description);
  together(host_, [&] {
    parts.task = find_named(registry_.tasks, "task", config.task().kind()).make(*parts.context);
  });
  parts.state = std::make_unique<ReplicatedState>(*parts.context, parts.task->learners());
  if (config.trainer().mode() != "train")
    refuse_dissent(host_, "evaluation data of " + fingerprint_of(parts.task->dataset(Split::kEval)));
  return config.trainer().mode() == "eval" ? evaluate_only() : train();
}

void Session::refuse_disagreement() const {
  std::string own = fmt::format("version {}\n", version());
  for (const Setting& setting : all_settings()) {
    if (!setting.about().per_host())
      own += fmt::format("{} {}\n", setting.key(), setting.text(configuration_.values));
  }
  refuse_dissent(host_, own);
}

ExitCode Session::train() {
  const Config& config = configuration_.values;
  const TrainerConfig& trainer = config.trainer();
  Parts& parts = *parts_;
  const Dataset& dataset = parts.task->dataset(Split::kTrain);
  const std::string fingerprint = fingerprint_of(dataset);

  refuse_dissent(host_, "training data of " + fingerprint);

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
  on_first_rank(host_, [&] {
    // A run's logs are about its own weights.
    if (!stored && fs::exists(fs::path(config.trainer().model_dir()) / "params.yaml"))
      return log::info("{}", result->summary);
    Reporter(config.trainer(), std::nullopt, {}).evaluated(step, *result);
  });
  return judge_accuracy(*parts.context, result->accuracy.value_or(0));
}

void Session::lock_run_folder() {
  const fs::path folder = configuration_.values.trainer().model_dir();
  if (fs::exists(folder) && !fs::is_directory(folder))
    throw bad_input("--model_dir: {} is a file", folder.string());
  refuse_to_start_afresh(folder);
  make_folder(folder);
  for (const auto began = Clock::now(); !(parts_->run_folder_lock = try_lock(folder / ".lock"));) {
    if (since(began) > kLockPatience) {
      // A file server keeps a lost host's lock for a while, so there another restart may succeed.
      throw Error(environment_value(kEarlierFirstHostVariable) ? ExitCode::kRankLost : ExitCode::kBadInput,
                  fmt::format("another trainer is using {}; stop it, or choose another --model_dir",
                              folder.string()));
    }
    std::this_thread::sleep_for(kLockPatience / 100);
  }
}

void Session::describe_run_folder() const {
  const fs::path folder = configuration_.values.trainer().model_dir();
  make_folder(folder / "logs");
  log::copy_to(folder / "logs" / "trainer.log");
  write_atomically(folder / "params.yaml", to_yaml(configuration_.values));
  parts_->endpoint->publish(folder);
}

void Session::announce_failure() const {
  if (parts_->endpoint) parts_->endpoint->announce_failure();
}

void Session::close() {
  parts_->loop.reset();  // NCCL can't end while a CUDA graph refers to it
  if (parts_->device_peers) parts_->device_peers->close();
  // mpirun ends all ranks when one exits with an error, so none may leave before rank 0 has had its say.
  any_rank(host_, false);
  parts_->watchdog.reset();
}

}  // namespace lockstep

#include "worker/train/training.h"

#include <cmath>

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "worker/checkpoint/watch.h"
#include "worker/tasks/settings.h"
#include "worker/train/agreement.h"
#include "worker/train/best_export.h"
#include "worker/train/conclusion.h"
#include "worker/train/dry_run.h"
#include "worker/train/evaluation.h"
#include "worker/train/evaluation_batches.h"
#include "worker/train/export_repair.h"
#include "worker/train/folder_lock.h"
#include "worker/train/micro_batch.h"
#include "worker/train/provenance.h"

namespace lockstep {
namespace {

void refuse_single_value_batch_norm(const Run& run, const RunPlan& plan) {
  const StepSettings step = step_settings(run.context());
  if (!step.batches.has_single_sample_pass(plan.order, plan.order.usable(cursor_of(plan.start)),
                                           step.sync_batch_norm))
    return;
  const ForwardProfile profile = profile_one_sample(run);
  on_first_rank(run.context().rank.host, [&] {
    if (!profile.single_value_batch_norm) return;
    throw bad_input(
        "a batch would give BatchNorm '{}' one value per channel; use --drop_last{} or another batch size",
        *profile.single_value_batch_norm,
        step.sync_batch_norm     ? ""
        : step.virtual_ranks > 0 ? ", fewer --virtual_ranks"
                                 : ", --sync_batchnorm");
  });
}

// Inductor tunes code for varying shapes to the first shapes that a rank happens to see.
void refuse_unrepeatable_code(const Run& run) {
  if (run.context().virtual_ranks() == 0 || !run.context().config.runtime().compile() ||
      !run.task().dataset(Split::kTrain).shapes_vary())
    return;
  throw AgreedError(
      ExitCode::kBadInput,
      "where the batches' shapes vary, --compile can't keep the bits that --virtual_ranks promises");
}

// Starting at step 0 beside another trainer's checkpoints would look like a resume.
void refuse_foreign_checkpoints(const RunFolder& folder) {
  std::error_code missing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder.root, missing)) {
    const std::string name = entry.path().filename().string();
    if (!matches(name, "checkpoint-[0-9]*") && !matches(name, "*.ckpt")) continue;
    throw bad_input(
        "{} holds another trainer's checkpoint, {}, which can't be resumed; choose a new --model_dir, and to "
        "start from those weights, load them into the model or pass --init_checkpoint",
        folder.root.string(), name);
  }
}

// A start without a checkpoint sets the exports aside, and its restart would then read other first weights.
void refuse_own_export_as_first_weights(const RunFolder& folder, const fs::path& given) {
  if (given.empty()) return;
  const fs::path place = fs::weakly_canonical(weights_file_at(given)).parent_path();
  if (place != fs::weakly_canonical(folder.latest_export()) &&
      place != fs::weakly_canonical(folder.best_export()))
    return;
  throw bad_input(
      "--init_checkpoint is an export of this --model_dir, which the run would replace; choose a new "
      "--model_dir");
}

void refuse_folder_for_new_run(const RunFolder& folder, const Config& config) {
  refuse_foreign_checkpoints(folder);
  if (fs::exists(folder.latest_export().parent_path()))
    refuse_own_export_as_first_weights(folder, config.task().init_checkpoint());
}

// These problems would otherwise show only in the middle of training, or at its first evaluation.
void refuse_what_would_fail_later(const Run& run, const RunPlan& plan, bool resumes) {
  if (run.python_task() == nullptr) refuse_single_value_batch_norm(run, plan);
  refuse_unrepeatable_code(run);
  if (!resumes && run.task().may_lack_labels()) {
    refuse_unlabelled(run, Split::kTrain);
    if (run.context().mode().reads_evaluation_data()) refuse_unlabelled(run, Split::kEval);
  }
}

void log_plan(const Run& run) {
  const Context& context = run.context();
  const TrainerConfig& trainer = context.config.trainer();
  const Learner& learner = *run.task().learners().front();
  const std::int64_t samples = run.task().dataset(Split::kTrain).size();
  log::info("{} on {}; {} over {}{}; rank 0 has {}", context.config.task().model(),
            samples == kUnknownCount ? "a stream" : fmt::format("{} samples", samples),
            count_of(context.rank.host.size(), "rank"), context.rank.peers.name(),
            learner.gradients.buckets().sharded() ? ", each updating a slice" : "", run.job().resources);
  if (run.python_task() != nullptr) {  // The script says which optimizers it has.
    log::info("global batch {} in micro-batches of {}; run folder {}", trainer.global_batch_size(),
              trainer.batch_size(), trainer.model_dir());
  } else {
    log::info("global batch {} in {} per {}; {} at a rate of {:g}{}; run folder {}",
              trainer.global_batch_size(), count_of(trainer.accumulation_steps(), "accumulation step"),
              context.virtual_ranks() > 0 ? "virtual rank" : "rank", trainer.optimizer(),
              fmt::join(trainer.lr(), ", "),
              std::ranges::max(trainer.momentum()) > 0 && trainer.optimizer() == "sgd"
                  ? fmt::format(" and momentum {:g}", fmt::join(trainer.momentum(), ", "))
                  : "",
              trainer.model_dir());
  }
  if (const Slices slices = context.slices(); slices.are_virtual) {
    log::info("{} with {} each (--slice_threads); rank 0 runs {}, {} at a time",
              count_of(slices.count, "virtual rank"), count_of(trainer.slice_threads(), "thread"),
              slices.local.size, slices_at_once(run.task()));
  }
  if (const int members = learner.store.members(); members > 1)
    log::info("an array of {} members, {}", members,
              learner.store.vmap_chunks() == 1 ? "fused" : "run in turn on each batch");
  for (const Learner* each : run.task().learners()) {
    const std::vector<ParameterGroup>& groups = each->optimizer.groups();
    for (const ParameterGroup& group : groups) {
      if (groups.size() > 1 || !group.name.empty())
        log::info("{}",
                  describe_group(group, each->store, {trainer.no_decay().begin(), trainer.no_decay().end()}));
    }
  }
}

// A run that is under way can't change its average any more, so it only gets the warning.
void check_lag_of_average(const RunPlan& plan, bool resumes) {
  constexpr double kWarnedShare = 0.05;
  constexpr double kRefusedShare = 0.5;
  const TrainerConfig& trainer = plan.config.trainer();
  const std::int64_t steps = last_step(trainer, plan.order, plan.start);
  const double share = std::pow(trainer.ema_decay(), steps);
  if (trainer.ema_warmup() || share <= kWarnedShare) return;
  const std::string lag =
      fmt::format("after the run's {}, the moving average would still be {:.0f}% the first weights",
                  count_of(steps, "step"), 100 * share);
  if (share > kRefusedShare && !resumes)
    throw bad_input("{}; leave out --ema_warmup=false, or lower --ema_decay", lag);
  log::warn("{}", lag);
}

}  // namespace

ExitCode Training::run(const Configuration& given, const Options& options) {
  if (const auto code = open(given, options)) return *code;
  for (loop_->start(); loop_->has_steps_left();) loop_->step();
  return loop_->finish();
}

std::optional<ExitCode> Training::open(const Configuration& given, const Options& options) {
  Configuration configuration = given;
  Communicator& host = job_.rank.host;
  const RunFolder folder{configuration.values.trainer().model_dir()};
  // An earlier start settles the batch and the rate, so it is read first. A new folder is made only once the
  // data and the model have proved good.
  const auto has_started = [&] {
    std::error_code unreadable;  // Locking the folder will report this error.
    return any_rank(host, host.rank() == 0 && fs::exists(folder.checkpoints(), unreadable));
  };
  const bool started = has_started();
  if (started) lock(folder, options.is_part);
  std::optional<Checkpoint> checkpoint = started ? find_checkpoint(job_.rank, folder) : std::nullopt;
  const std::optional<Manifest> stored = checkpoint ? std::optional(checkpoint->manifest) : std::nullopt;
  stored ? resume_from(*stored, configuration) : begin_afresh(configuration);
  configuration.resume.records_samples = true;
  if (!stored) on_first_rank(host, [&] { refuse_folder_for_new_run(folder, configuration.values); });
  together(host, [&] { resolve_batches(configuration, stored, host.size()); });

  run_ = open_run(std::move(configuration), job_);
  const std::string data = fingerprint_of(run_->task().dataset(Split::kTrain));
  check_same_on_all_ranks(host, "training data of " + data);
  const DataContents contents = contents_of_data(run_->context(), run_->task());
  const Platform platform = platform_of_job(run_->context());
  const auto make_loop = [&] {
    loop_.reset();
    together(host, [&] {
      RunPlan plan = plan_run(run_->context(), run_->task(), data, contents, stored, options.schedule_epochs);
      plan.platform = platform;
      loop_ = std::make_unique<TrainingLoop>(*run_, std::move(plan));
    });
  };
  make_loop();
  if (!options.is_part) on_first_rank(host, [&] { check_lag_of_average(loop_->plan(), stored.has_value()); });
  if (!started) {
    lock(folder, options.is_part);
    if (has_started()) {  // A trainer that was ending has saved meanwhile.
      loop_.reset();
      run_.reset();
      return open(given, options);
    }
  }
  if (stored && !options.is_part) {
    refuse_shorter_run(loop_->plan());
    if (loop_->finished()) refuse_other_batch(given, *stored, host.size());
  }
  if (loop_->finished()) return conclude_finished_run(checkpoint);

  if (stored) repair_best_export(*run_, state());
  run_->load(std::exchange(checkpoint, std::nullopt));
  if (run_->context().config.trainer().auto_batch_size()) {
    fit_micro_batch(*run_, stored);
    make_loop();
  }
  const RunPlan& plan = loop_->plan();
  refuse_what_would_fail_later(*run_, plan, stored.has_value());
  // The metrics may look into the run folder, but their failure must leave its exports as they are.
  if (!options.is_part) on_first_rank(host, job_.publish);
  if (!stored || plan.compares_afresh) try_user_metrics(*run_);
  on_first_rank(host, [&] {
    prepare_folder(plan, stored.has_value());
    warn_of_other_bits(plan.config, platform, stored);
  });
  log_plan(*run_);
  if (stored)
    log::info("resuming from step {}, saved by {}", plan.start.step(), count_of(stored->ranks(), "rank"));
  return std::nullopt;
}

ExitCode Training::conclude_finished_run(const std::optional<Checkpoint>& checkpoint) {
  repair_latest_export(*run_, state());
  repair_best_export(*run_, state());
  if (run_->python_task() != nullptr) run_->load(checkpoint);  // The script goes on with its modules.
  log::info("{} is already finished; raise {} to go on", run_->folder().root.string(),
            out_of_patience(loop_->plan().config.trainer(), state()) ? "--early_stopping_patience"
                                                                     : "--num_epochs or --train_steps");
  return conclude(*run_, loop_->plan().config, state(), loop_->last_step());
}

void Training::lock(const RunFolder& folder, bool is_part) {
  job_.rank.activity.enter(Phase::kCheckpoint);
  on_first_rank(job_.rank.host, [&] {
    if (fs::exists(folder.search()))
      throw bad_input("{} holds a search; choose a new --model_dir", folder.root.string());
    if (!folder_lock_) folder_lock_ = lock_run_folder(folder.root, is_part);
  });
}

void Training::prepare_folder(const RunPlan& plan, bool resuming) const {
  const RunFolder folder = run_->folder();
  const CheckpointStore store(folder.root);
  store.tidy(plan.start.step());
  fs::remove(folder.result());
  if (plan.start.finished()) store.reopen(plan.start.step());
  const std::string& criterion = plan.start.criterion();
  if (!resuming) set_aside(folder.latest_export());
  if (!resuming || plan.compares_afresh || (!criterion.empty() && criterion != run_->monitored().text()))
    set_aside(folder.best_export());
  if (!plan.config.task().data_source().empty() || run_->python_task() != nullptr) {
    if (!run_->configuration().resume.same_samples) fs::remove(folder.sample_digests());
    OutputFile::append_to(folder.sample_digests());  // Data processes write to this file only if it exists.
  }
  write_atomically(folder.params(), to_yaml(plan.config));
}

}  // namespace lockstep

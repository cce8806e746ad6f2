#include "worker/modes/stored_run.h"

#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "proto/members.h"
#include "worker/checkpoint/watch.h"
#include "worker/report/reporter.h"
#include "worker/train/evaluation.h"
#include "worker/train/micro_batch.h"
#include "worker/train/plan.h"
#include "worker/train/provenance.h"

namespace lockstep {

std::unique_ptr<Run> open_run_of(const std::function<fs::path()>& weights, Configuration configuration,
                                 const Job& job) {
  Communicator& host = job.rank.host;
  Provenance provenance;
  on_first_rank(host, [&] {
    if (const fs::path file = weights(); !file.empty()) provenance = Provenance::of(file);
  });
  provenance.share(host);
  together(host, [&] { provenance.apply_to(configuration); });
  std::unique_ptr<Run> run = open_run(std::move(configuration), job);
  on_first_rank(host, [&] { provenance.check(run->task()); });
  return run;
}

std::optional<Manifest> open_with_weights(std::unique_ptr<Run>& run, const Configuration& configuration,
                                          const Job& job, std::string_view doing) {
  const std::string& given = configuration.values.task().init_checkpoint();
  const std::string& folder = configuration.values.trainer().model_dir();
  std::optional<Checkpoint> checkpoint = find_checkpoint(job.rank, {folder});
  // A fine-tuning run's own command names the weights that it began with, and means those it has now.
  if (checkpoint && !given.empty() && stored_config(checkpoint->manifest).task().init_checkpoint() != given)
    checkpoint.reset();
  const auto weights = [&] {
    return checkpoint ? checkpoint->folder / kModelFile : given.empty() ? fs::path() : weights_file_at(given);
  };
  run = open_run_of(weights, configuration, job);

  // A folder that is named for an evaluation, or that a run has trained in, is meant to hold the weights.
  const bool expects_checkpoint =
      configuration.given("model_dir") &&
      (!run->context().mode().predicts || any_rank(job.rank.host, fs::exists(RunFolder{folder}.params())));
  if (!checkpoint && given.empty() && (run->context().imported == nullptr || expects_checkpoint))
    throw AgreedError(ExitCode::kBadInput,
                      folder + " has no checkpoint to evaluate; see --model_dir and --init_checkpoint");
  const std::string& model = run->context().config.task().model();
  if (!checkpoint && given.empty() && configuration.given("model_dir") && !model.starts_with(folder + "/"))
    log::warn("{} has no checkpoint, so the weights are those that {} was exported with", folder, model);
  if (checkpoint) check_fits(*run, checkpoint->manifest);
  run->load(checkpoint);
  fit_micro_batch(*run, std::nullopt);
  const std::int64_t step = checkpoint ? checkpoint->manifest.state().step() : 0;
  job.rank.activity.set_step(step);
  log::info("{} {} on {}; rank 0 has {}", doing,
            checkpoint      ? fmt::format("step {} of {}", step, folder)
            : given.empty() ? model
                            : given,
            count_of(job.rank.host.size(), "rank"), job.resources);
  return checkpoint ? std::optional(checkpoint->manifest) : std::nullopt;
}

void check_fits(const Run& run, const Manifest& stored) {
  const Context& context = run.context();
  together(context.rank.host, [&] {
    // Nothing is held out of other data, so the settings for that are not compared.
    Config config = context.config;
    if (!run.configuration().resume.resumes || context.mode().predicts) {
      for (const char* name : {"validation_fraction", "split_seed"})
        find_setting(name).copy(stored_config(stored), config);
    }
    refuse_changes(config, context.model_fingerprint(), stored, About::MODEL);
    if (stored.companions_fingerprint() == fingerprint_of(run.task().assets())) return;
    throw bad_input(
        "{} was trained with another vocabulary or other classes; give the training run's data and flags",
        run.folder().root.string());
  });
}

std::int64_t evaluation_global_batch(const Run& run, const std::optional<Manifest>& stored) {
  const TrainerConfig& trainer = run.context().config.trainer();
  if (trainer.global_batch_size() > 0) return trainer.global_batch_size();
  return stored ? stored_config(*stored).trainer().global_batch_size()
                : trainer.batch_size() * run.context().slices().count;
}

void report_evaluation(const Run& run, const RunState& state, const Evaluations& results) {
  const Config& config = run.context().config;
  on_first_rank(run.context().rank.host, [&] {
    // Each report opens a new reporter, since a trainer that resumes replaces the files.
    Reporter reporter({run.folder(), member_count(config), config.trainer().log_steps()}, std::nullopt, {});
    reporter.evaluated(state, results);
    reporter.show(state.step(), draw_pictures(run.task()));
  });
}

}  // namespace lockstep

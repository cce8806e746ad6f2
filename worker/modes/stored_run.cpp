#include "worker/modes/stored_run.h"

#include "collectives/exchange.h"
#include "proto/members.h"
#include "worker/report/reporter.h"
#include "worker/train/evaluation.h"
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

void check_fits(const Run& run, const Manifest& stored) {
  const Context& context = run.context();
  together(context.host, [&] {
    // Other data has nothing to hold out.
    Config config = context.config;
    if (!run.configuration().earlier.resumes) {
      for (const char* name : {"validation_fraction", "split_seed"})
        find_setting(name).copy(stored_config(stored), config);
    }
    refuse_changes(config, context.model_fingerprint(), stored, About::MODEL);
    if (stored.companions_fingerprint() == fingerprint_of(run.task().companions())) return;
    throw bad_input(
        "{} was trained with another vocabulary or other classes; give the training run's data and flags",
        run.folder().root.string());
  });
}

std::int64_t evaluation_global_batch(const Run& run, const std::optional<Manifest>& stored) {
  const TrainerConfig& trainer = run.context().config.trainer();
  if (trainer.global_batch_size() > 0) return trainer.global_batch_size();
  return stored ? stored_config(*stored).trainer().global_batch_size()
                : trainer.batch_size() * run.context().host.size();
}

void report_evaluation(const Run& run, const RunState& state, const Evaluations& results) {
  const Config& config = run.context().config;
  on_first_rank(run.context().host, [&] {
    // A new one each time, since a trainer that resumes replaces the files.
    Reporter reporter({run.folder(), member_count(config), config.trainer().log_steps()}, std::nullopt, {});
    reporter.evaluated(state, results);
    reporter.show(state.step(), draw_pictures(run.task()));
  });
}

}  // namespace lockstep

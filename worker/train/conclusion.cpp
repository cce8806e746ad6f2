#include "worker/train/conclusion.h"

#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "proto/members.h"
#include "worker/checkpoint/frozen_file.h"
#include "worker/report/ranking.h"
#include "worker/train/best_export.h"
#include "worker/train/evaluation.h"

namespace lockstep {
namespace {

// A finished run of one member leaves ordinary state dicts, with the frozen weights in them.
void complete_exports(const RunFolder& folder) {
  for (const fs::path& file : {folder.latest_export() / kModelFile, folder.best_export() / kModelFile}) {
    if (fs::exists(file) && read_metadata(InputFile(file).map().view).contains(kFrozenKey))
      WholeWeights::of(file).write(file);
  }
}

}  // namespace

void write_result(const RunFolder& folder, const Config& trained, int member) {
  nlohmann::ordered_json result{{"folder", fs::relative(trained.trainer().model_dir(), folder.root).string()},
                                {"export", "latest"}};
  if (member_count(trained) > 1) result["member"] = member;
  if (!trained.task().lora_alpha().empty())
    result["lora_alpha"] = member_value(trained.task().lora_alpha(), member);
  // Under early stopping the result is the best export.
  if (const auto step = step_in(try_read_file(best_info_file(trained, member)).value_or(""));
      step && trained.trainer().early_stopping_patience() > 0)
    result.update({{"export", "best"}, {"step", *step}});
  if (const std::string text = dump_json(result) + "\n"; try_read_file(folder.result()) != text)
    write_atomically(folder.result(), text);
}

ExitCode conclude(const Run& run, const Config& config, const RunState& state, std::int64_t last_step) {
  Communicator& host = run.context().rank.host;
  const std::string best =
      state.has_best_accuracy() ? fmt::format("; best accuracy {:.2f}%", state.best_accuracy()) : "";
  const fs::path folder = run.folder().latest_export();
  on_first_rank(host, [&] {
    state.members_size() > 1 ? report_members(config, state) : complete_exports(run.folder());
    write_result(run.folder(), config, state.members_size() > 1 ? rank_members(config, state).front() : 0);
  });
  if (state.skipped_files() > 0)
    log::info("bad files were left out of training {}", count_of(state.skipped_files(), "time"));
  if (state.step() < last_step && out_of_patience(config.trainer(), state)) {
    log::info("stopped early: {} in a row did not improve ({}); the best weights are in {}",
              count_of(config.trainer().early_stopping_patience(), "evaluation"), state.criterion(),
              run.folder().best_export().string());
  }
  log::info("finished at step {}{}; the weights are in {}", state.step(), best,
            (state.members_size() > 1 ? folder : folder / kModelFile).string());
  return judge_accuracy(host, state.best_accuracy(), config.trainer().target_accuracy());
}

}  // namespace lockstep

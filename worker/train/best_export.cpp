#include "worker/train/best_export.h"

#include "base/json.h"
#include "base/log.h"
#include "collectives/exchange.h"
#include "job/run_folder.h"
#include "proto/members.h"

namespace lockstep {
namespace {

bool beats_stored(const fs::path& file, const std::string& criterion, const RunState::Member& member) {
  auto stored = parse_json_or_null(fs::exists(file) ? read_file(file) : "");
  if (!stored.is_object() || stored["criterion"] != criterion || !stored["score"].is_number()) return true;
  RunState::Member best;
  best.set_score(stored["score"].get<double>());
  if (stored["loss"].is_number()) (*best.mutable_metrics())["loss"] = stored["loss"].get<double>();
  return standing_of(member) > standing_of(best);
}

}  // namespace

fs::path best_info_file(const Config& config, int member) {
  return RunFolder{config.trainer().model_dir()}.best_export() /
         member_file("info.json", member, member_count(config));
}

std::optional<std::int64_t> step_in(const std::string& info) {
  auto parsed = parse_json_or_null(info);
  if (!parsed.is_object() || !parsed["step"].is_number_integer()) return std::nullopt;
  return parsed["step"].get<std::int64_t>();
}

void export_if_best(const Context& context, Saver& saver, RunState& state, const Evaluations& results) {
  context.rank.activity.enter(Phase::kCheckpoint);
  on_first_rank(context.rank.host, [&] {
    for (int member = 0; member < std::ssize(results); ++member) {
      const fs::path file = best_info_file(context.config, member);
      const double score = results[member].score;
      if (!state.members(member).has_score() || !beats_stored(file, state.criterion(), state.members(member)))
        continue;

      // The weights come first: after a kill in between, the evaluation is repeated and still wins.
      saver.write_export(member, file.parent_path());
      nlohmann::ordered_json info{{"step", state.step()},
                                  {"best_ckpt_global_step", state.step()},
                                  {"criterion", state.criterion()},
                                  {"score", score}};
      for (const Metric& metric : results[member].metrics)
        std::visit([&](auto number) { info[metric.name] = number; }, metric.value);
      write_atomically(file, dump_json(info, 2) + "\n");
    }
  });
  // Any rank may be the one that writes the next checkpoint.
  for (int member = 0; member < std::ssize(results); ++member) {
    const auto info =
        context.rank.host.rank() == 0 ? try_read_file(best_info_file(context.config, member)) : "";
    RunState::Member& record = *state.mutable_members(member);
    record.set_best_info(broadcast_text(context.rank.host, info.value_or("")));
    const bool stops_early = context.config.trainer().early_stopping_patience() > 0;
    record.set_kept_step(stops_early ? step_in(record.best_info()).value_or(0) : 0);
  }
}

void set_aside(const fs::path& exports) {
  if (!fs::exists(exports)) return;
  for (int number = 1;; ++number) {
    const fs::path aside = fmt::format("{}-earlier-{}", exports.string(), number);
    if (fs::exists(aside)) continue;
    rename_durably(exports, aside);
    return log::info("what {} held is kept as {}", exports.string(), aside.filename().string());
  }
}

}  // namespace lockstep

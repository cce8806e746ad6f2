#include "worker/train/export_repair.h"

#include "base/log.h"
#include "collectives/exchange.h"
#include "proto/members.h"
#include "worker/checkpoint/frozen_file.h"
#include "worker/checkpoint/watch.h"
#include "worker/train/best_export.h"

namespace lockstep {
namespace {

// A file that can't be read just now may well be sound, so that error is passed on.
bool finds_no_damage(const std::function<void()>& read) {
  try {
    read();
    return true;
  } catch (const ReadError&) {
    throw;
  } catch (const Error&) {
    return false;
  }
}

bool is_sound_export(const fs::path& file) {
  return fs::exists(file) && finds_no_damage([&] { WholeWeights::of(file); });
}

bool has_sound_checkpoint(const fs::path& folder, std::int64_t step) {
  return checkpoints_in(folder).contains(step) &&
         finds_no_damage([&] { CheckpointStore(folder).read(step); });
}

// Asks `question` on rank 0, and returns the answer on all ranks.
bool first_rank_finds(Communicator& host, const std::function<bool()>& question) {
  bool found = false;
  on_first_rank(host, [&] { found = question(); });
  return any_rank(host, found);
}

// Only rank 0's `step` counts. A damaged file is kept, since it may be one that the user has edited.
void rebuild_export(Run& run, const fs::path& file, int member, std::int64_t step) {
  Communicator& host = run.context().rank.host;
  Checkpoint checkpoint;
  on_first_rank(host, [&] { checkpoint = CheckpointStore(run.folder().root).read(step); });
  run.load(checkpoint);
  on_first_rank(host, [&] {
    set_aside(file);
    run.saver().write_export(member, file.parent_path());
    log::info("{} was missing or damaged, and is rebuilt from the checkpoint of step {}", file.string(),
              step);
  });
}

void give_up_best(const Run& run, const fs::path& file, int member, std::int64_t step) {
  const Config& config = run.context().config;
  const std::string loss =
      fmt::format("{} is missing or damaged, and no checkpoint of its step {} is left", file.string(), step);
  if (config.trainer().early_stopping_patience() > 0)
    throw bad_input("{}; restore it, or choose a new --model_dir", loss);
  log::warn("{}; the comparison starts afresh", loss);
  set_aside(file);
  fs::remove(best_info_file(config, member));
}

}  // namespace

void repair_latest_export(Run& run, const RunState& state) {
  const int members = member_count(run.context().config);
  for (int member = 0; member < members; ++member) {
    const fs::path file = run.folder().latest_export() / member_file(kModelFile, member, members);
    if (first_rank_finds(run.context().rank.host, [&] { return !is_sound_export(file); }))
      rebuild_export(run, file, member, state.step());
  }
}

void repair_best_export(Run& run, const RunState& state) {
  const Context& context = run.context();
  if (state.criterion() != run.monitored().text()) return;  // The comparison starts afresh.
  for (int member = 0; member < state.members_size(); ++member) {
    const fs::path file = run.folder().best_export() / member_file(kModelFile, member, state.members_size());
    const fs::path info_file = best_info_file(context.config, member);
    std::string info;
    const auto can_be_rebuilt = [&] {
      // The info file is newer than the checkpoint's copy if the run was killed before it had saved again.
      info = try_read_file(info_file).value_or("");
      const bool has_info = step_in(info).has_value();
      if (!has_info) info = state.members(member).best_info();
      const auto step = step_in(info);
      if (!step) return false;
      const bool is_sound = is_sound_export(file);
      if (is_sound && has_info) return false;
      if (has_sound_checkpoint(run.folder().root, *step)) return true;
      is_sound ? write_atomically(info_file, info) : give_up_best(run, file, member, *step);
      return false;
    };
    if (!first_rank_finds(context.rank.host, can_be_rebuilt)) continue;
    rebuild_export(run, file, member, step_in(info).value_or(0));
    on_first_rank(context.rank.host, [&] { write_atomically(info_file, info); });
  }
}

}  // namespace lockstep

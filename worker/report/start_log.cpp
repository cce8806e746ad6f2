#include "worker/report/start_log.h"

#include "base/time.h"
#include "collectives/exchange.h"
#include "job/run_folder.h"
#include "proto/json.h"

namespace lockstep {

StartLog::StartLog(const Rank& rank, const RunFolder& folder, std::int64_t step)
    : rank_(rank), before_(rank.activity.snapshot(0).total) {
  start_.set_time(unix_time());
  start_.set_first_step(step);
  on_first_rank(rank.host, [&] {
    int number = 1;
    while (fs::exists(file_ = folder.start(number))) ++number;
    make_folder(file_.parent_path());
  });
  update(step);
}

void StartLog::update(std::int64_t step, std::string_view ending) {
  Start::Rank local;
  local.set_host(host_name());
  const Activity::PhaseSeconds now = rank_.activity.snapshot(0).total;
  for (std::size_t phase = 0; phase < now.size(); ++phase)
    (*local.mutable_seconds())[std::string(kPhaseNames.at(phase))] = now.at(phase) - before_.at(phase);
  const std::vector<std::string> ranks = gather_texts(rank_.host, local.SerializeAsString());
  if (file_.empty()) return;

  start_.set_last_step(step);
  start_.set_ending(ending);
  start_.clear_ranks();
  for (const std::string& bytes : ranks) {
    if (!start_.add_ranks()->ParseFromString(bytes)) throw failure("a rank's times do not parse");
  }
  // The file is not synced, since training waits for the write and nothing depends on it. A full disk is left
  // for the checkpoint to report.
  try {
    const fs::path scratch = file_.parent_path() / ".scratch";
    OutputFile::create(scratch).write(to_json(start_));
    fs::rename(scratch, file_);
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace lockstep

#include "worker/rank/watchdog.h"

#include <algorithm>

#include "base/alarm.h"
#include "base/log.h"
#include "proto/launcher_events.h"
#include "worker/rank/readings.h"

namespace lockstep {
namespace {

constexpr Seconds kTick{0.02};
constexpr Seconds kAnswerTime{1};
// The time that the rank whose turn it is to report gets, before the others do it themselves.
constexpr Seconds kDeference{1};

bool all_answered(const std::vector<std::optional<RankStatus>>& statuses) {
  return std::ranges::all_of(statuses, [](const auto& status) { return status.has_value(); });
}

}  // namespace

Watchdog::Watchdog(const WatchdogSettings& settings, int rank, const Endpoint& endpoint, Activity& activity)
    : timeout_(settings.timeout),
      io_timeout_(settings.io_timeout),
      rank_(rank),
      endpoint_(endpoint),
      activity_(activity),
      thread_([this](const std::stop_token& stop) { watch(stop); }) {}

void Watchdog::watch(const std::stop_token& stop) {
  Clock::time_point woken;
  for (auto before = Clock::now(); sleep_unless_stopped(stop, kTick); before = Clock::now()) {
    // A rank that was itself suspended has learned nothing about the others.
    const bool suspended = since(before) > kSuspensionGap;
    if (suspended) woken = Clock::now();
    if (suspended || in_patient_work()) activity_.heartbeat().beat();
    if (Requests::take_teardown_signal() && since(woken) > kSuspensionGap) look_for_the_dead(stop);
    if (activity_.heartbeat().silence() > timeout_) inquire(stop);
  }
}

// Opening data or syncing a file gives no sign of life for as long as it takes.
bool Watchdog::in_patient_work() const {
  const Activity::Snapshot now = activity_.snapshot(0);
  return (now.phase == Phase::kStarting || now.phase == Phase::kCheckpoint) &&
         !activity_.heartbeat().waiting() && now.time_in_phase < io_timeout_;
}

void Watchdog::inquire(const std::stop_token& stop) {
  Statuses statuses = endpoint_.job().statuses(kAnswerTime);
  if (!all_answered(statuses))
    statuses = endpoint_.job().statuses(kAnswerTime);  // one lost packet is no verdict
  const bool complete = all_answered(statuses);
  for (const auto& status : statuses) {
    if (complete && status) activity_.heartbeat().excuse(Seconds(status->idle_seconds()));
  }
  if (activity_.heartbeat().silence() > timeout_) end_job(statuses, stop);
}

// mpirun's own report of a dead rank comes later, and knows of no step. A dead rank's port refuses at once;
// one that is merely slow to answer proves nothing.
void Watchdog::look_for_the_dead(const std::stop_token& stop) {
  const auto began = Clock::now();
  if (all_answered(endpoint_.job().statuses(kAnswerTime))) return;
  const Statuses statuses = endpoint_.job().statuses(kAnswerTime);
  if (!all_answered(statuses) && since(began) < kAnswerTime && !endpoint_.failure_announced())
    end_job(statuses, stop);
}

void Watchdog::end_job(const Statuses& statuses, const std::stop_token& stop) {
  if (!is_reporter(statuses) || endpoint_.failure_announced()) sleep_unless_stopped(stop, kDeference);
  if (stop.stop_requested()) return;
  if (endpoint_.failure_announced()) std::_Exit(static_cast<int>(ExitCode::kRankLost));
  log::error("{}", stall_report(statuses));
  tell_launcher(LauncherEvent::RANK_LOST);
  endpoint_.announce_failure();
  std::_Exit(static_cast<int>(ExitCode::kRankLost));
}

bool Watchdog::is_reporter(const Statuses& statuses) const {
  return std::none_of(statuses.begin(), statuses.begin() + rank_,
                      [](const auto& status) { return status.has_value(); });
}

std::string Watchdog::stall_report(const Statuses& statuses) const {
  const auto line = [&](int rank, const RankStatus& known, std::string_view what) {
    return fmt::format("rank {} on {}, step {}: {}; last collective: {}", rank,
                       endpoint_.job().cluster.ranks(rank).host(), known.step(), what,
                       known.last_collective());
  };
  // A rank that can't answer stands where this one is waiting for it.
  const RankStatus own = status_of(activity_, rank_);
  std::vector<RankStatus> answers;
  for (int rank = 0; const auto& status : statuses) {
    if (!status && rank != rank_)
      return line(rank, own, "it does not answer, so it is dead, frozen or cut off");
    answers.push_back(status.value_or(own));
    ++rank;
  }
  const auto lag = [](const RankStatus& status) {
    return std::tuple(status.waiting(), status.step(), status.collectives());
  };
  const auto [last, first] = std::ranges::minmax(answers, {}, lag);
  const bool all_alike = last.waiting() && lag(last) == lag(first);
  return line(last.rank(), last,
              fmt::format("no progress for {:.0f} s in the phase '{}'{}", last.idle_seconds(), last.phase(),
                          all_alike ? ", like every rank, so the network or a device has stalled" : ""));
}

}  // namespace lockstep

#include "worker/rank/watchdog.h"

#include <algorithm>
#include <cstring>

#include "base/alarm.h"
#include "base/log.h"
#include "job/events.h"
#include "worker/rank/readings.h"

namespace lockstep {
namespace {

constexpr Seconds kTick{0.02};
constexpr Seconds kAnswerTime{1};
constexpr Seconds kInquiryInterval{0.2};
// A rank that has announced a failure gets this long to exit first, so that the job has its exit code.
constexpr Seconds kDeference{1};
// mpirun wakes a frozen rank before it kills it; Open MPI 4.1 then takes two seconds.
constexpr Seconds kTeardownTime{3};
constexpr int kSilencesOfTheLost = 3;  // A saver that all ranks poll may drop a request.

// Returns how long past the timeout `rank` waits for a lower rank's report before it makes its own. The lower
// rank may be blocked on its log. Ranks take turns, all within kWatchdogHeadStart.
Seconds patience_of(int rank) { return Seconds(2.5 + (0.3 * std::min(rank, 4))); }

void follow_announcer(const std::stop_token& stop) {
  if (sleep_unless_stopped(stop, kDeference)) std::_Exit(static_cast<int>(ExitCode::kRankLost));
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
  bool signalled = false;
  for (auto before = Clock::now(); sleep_unless_stopped(stop, kTick); before = Clock::now()) {
    // A rank that was itself suspended has learned nothing about the others.
    const bool suspended = since(before) > kSuspensionGap;
    if (suspended) woken = Clock::now();
    if (suspended || in_patient_work()) activity_.heartbeat().beat();
    if (const auto saver = endpoint_.saver()) leave_after(saver);
    const bool torn_down = Requests::take_teardown_signal() && since(woken) > kTeardownTime;
    signalled = signalled || torn_down;
    const bool stalled = activity_.heartbeat().silence() > timeout_;
    if ((signalled || stalled) && endpoint_.failure_announced() && !endpoint_.saver())
      return follow_announcer(stop);
    if (endpoint_.rescue().take_suspicion() || torn_down) look_for_the_dead(stop);
    if (stalled) inquire(stop);
  }
}

// Opening data or syncing a file gives no heartbeat until it ends, so such work gets io_timeout instead.
bool Watchdog::in_patient_work() const {
  const Activity::Snapshot now = activity_.snapshot(0);
  return (now.phase == Phase::kStarting || now.phase == Phase::kCheckpoint) &&
         !activity_.heartbeat().waiting() && now.time_in_phase < io_timeout_;
}

// Another rank's progress counts as soon as its answer arrives, since surveying a large job takes a while.
Survey Watchdog::survey() const {
  const JobHandle& job = endpoint_.job();
  return survey_job(rank_, job.cluster.ranks_size(), [&](std::span<const int> ranks) {
    auto statuses = job.only(ranks).statuses(kAnswerTime);
    for (const auto& status : statuses) {
      if (status)
        activity_.heartbeat().excuse(
            Seconds(rank_ == 0 ? status->idle_seconds() : status->stalled_seconds()));
    }
    return statuses;
  });
}

void Watchdog::inquire(const std::stop_token& stop) {
  const Survey found = survey();
  const Seconds overdue = activity_.heartbeat().silence() - timeout_;
  if (overdue > (found.lower ? patience_of(rank_) : Seconds(0))) end_job(found, stop);
  sleep_unless_stopped(stop, kInquiryInterval);
}

// mpirun's report of a dead rank comes later, and names no step. A dead rank's port refuses connections at
// once, whereas a slow answer proves nothing.
void Watchdog::look_for_the_dead(const std::stop_token& stop) {
  const auto began = Clock::now();
  const Survey found = survey();
  if (found.silent && since(began) < kAnswerTime) end_job(found, stop);
}

void Watchdog::end_job(const Survey& found, const std::stop_token& stop) {
  if (stop.stop_requested() || endpoint_.failure_announced()) return;
  const auto [report, saver] = blame(found);
  log::error("{}", report);
  endpoint_.announce_failure(saver);
  leave_after(saver);
}

// Waits for the saver before it exits, since the first rank to exit ends them all.
void Watchdog::leave_after(std::optional<int> saver) {
  if (saver) saver == rank_ ? await_own_save() : await_save_by(*saver);
  if (endpoint_.rescue().has_saved()) tell_launcher(LauncherEvent::SURVIVORS_SAVED);
  tell_launcher(LauncherEvent::RANK_LOST);
  std::_Exit(static_cast<int>(ExitCode::kRankLost));
}

void Watchdog::await_own_save() {
  Rescue& rescue = endpoint_.rescue();
  if (!rescue.ask()) return;
  Heartbeat& heartbeat = activity_.heartbeat();
  heartbeat.interrupt();
  if (const auto peers = device_peers_.load().lock()) peers->give_up();
  for (const auto began = Clock::now(); rescue.is_asked(); std::this_thread::sleep_for(kTick)) {
    if (in_patient_work()) heartbeat.beat();
    if (since(began) > kAnswerTime && heartbeat.local_silence() > timeout_)
      return;  // This rank is stuck too.
  }
}

void Watchdog::await_save_by(int saver) {
  endpoint_.rescue().stand_by();
  const JobHandle job = endpoint_.job().only({&saver, 1});
  for (int silences = 0; silences < kSilencesOfTheLost; std::this_thread::sleep_for(kAnswerTime / 2)) {
    activity_.heartbeat().excuse(Seconds(0));
    silences = job.statuses(kAnswerTime).front() ? 0 : silences + 1;
  }
}

Watchdog::Blame Watchdog::blame(const Survey& found) const {
  const auto line = [&](int rank, const RankStatus& known, std::string_view what) {
    return fmt::format("rank {} on {}, step {}: {}; last collective: {}", rank,
                       endpoint_.job().cluster.ranks(rank).host(), known.step(), what,
                       known.last_collective());
  };
  // A rank that can't answer is reported at this rank's step and collective, where this rank waits for it.
  const RankStatus local = status_of(activity_, rank_);
  if (found.silent) {
    const auto signal = endpoint_.fatal_signal(*found.silent);
    return {line(*found.silent, local,
                 signal ? fmt::format("it died of signal {} ({})", *signal, ::strsignal(*signal))
                        : "it does not answer, so it is dead, frozen or cut off"),
            rank_};
  }
  std::vector<RankStatus> answers = found.others;
  answers.insert(answers.begin(), local);
  if (found.lower) answers.insert(answers.begin(), *found.lower);
  const auto lag = [](const RankStatus& status) {
    return std::tuple(status.waiting(), status.step(), status.collectives());
  };
  const auto [last, first] = std::ranges::minmax(answers, {}, lag);
  const bool all_alike = last.waiting() && lag(last) == lag(first);
  // A rank that waits for the others is free to save, but not to a disk that has stalled.
  const auto waiting = std::ranges::find_if(answers, &RankStatus::waiting);
  const bool disk_stalled =
      !last.waiting() && last.phase() == kPhaseNames[static_cast<int>(Phase::kCheckpoint)];
  return {line(last.rank(), last,
               fmt::format("no progress for {:.0f} s in the phase '{}'{}", last.idle_seconds(), last.phase(),
                           all_alike ? ", like every rank, so the network or a device has stalled" : "")) +
              (last.stack().empty() ? "" : "\n" + last.stack()),
          waiting == answers.end() || disk_stalled ? std::nullopt
                                                   : std::optional(found.lower ? rank_ : waiting->rank())};
}

}  // namespace lockstep

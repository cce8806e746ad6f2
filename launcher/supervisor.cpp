#include "launcher/supervisor.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "job/events.h"
#include "job/handle.h"
#include "launcher/loopback.h"
#include "launcher/mpirun.h"
#include "launcher/ownership.h"
#include "launcher/plan.h"
#include "launcher/resizer.h"
#include "launcher/slurm.h"

namespace lockstep {
namespace {

constexpr Seconds kTick{0.02};
constexpr Seconds kLongestBackoff{60};
// The back-off starts anew after a run of this length, or after survivors have saved a step.
constexpr Seconds kHealthyRun{60};
constexpr Seconds kReminderInterval{0.5};
// mpirun ends its ranks in half a second, but may then wait for ever on a host that is cut off.
constexpr Seconds kTeardownTime{1.5};
constexpr Seconds kSuspensionTime{2};
constexpr int kInterrupted = 128 + SIGINT;

constexpr int code(ExitCode value) { return static_cast<int>(value); }

// Returns whether a restart would end the same way.
bool is_final(int exit_code) {
  return std::ranges::count(std::array{ExitCode::kDone, ExitCode::kBadInput, ExitCode::kDiverged,
                                       ExitCode::kTargetMissed, ExitCode::kStopped},
                            exit_code, code) > 0;
}

// An anonymous file needs no clean-up, and mpirun can open it for as long as this process lives.
class MemoryFile {
 public:
  explicit MemoryFile(std::string_view text) : descriptor_(::memfd_create("trainrun", MFD_CLOEXEC)) {
    if (::write(descriptor_.get(), text.data(), text.size()) != std::ssize(text))
      throw failure("cannot make a file for mpirun: {}", describe_errno());
  }
  std::string path() const { return fmt::format("/proc/{}/fd/{}", ::getpid(), descriptor_.get()); }

 private:
  Descriptor descriptor_;
};

// Runs mpirun and relays its standard error, except for the ranks' events.
class Mpirun : public Process {
 public:
  explicit Mpirun(const Command& command) : Process(command, Capture::kErrors) {}
  ~Mpirun() { show(events_.held()); }

  // Relays mpirun's output, after waiting up to `patience` for any. Returns whether there was some.
  bool relay(Seconds patience) {
    const std::string piece = read(patience);
    show(events_.pass(piece));
    return !piece.empty();
  }
  bool saw(LauncherEvent::Kind kind) const { return events_.saw(kind); }
  std::optional<LauncherEvent> take(LauncherEvent::Kind kind) { return events_.take(kind); }

  // Wakes a stopped mpirun, which would relay no output, signal or exit. The delay lets a job be suspended as
  // a whole, this process included.
  void keep_awake() {
    if (was_stopped()) stopped_at_ = Clock::now();
    if (!stopped_at_ || since(*stopped_at_) < kSuspensionTime) return;
    log::warn("mpirun had been stopped; waking it");
    signal(SIGCONT);
    stopped_at_.reset();
  }

 private:
  static void show(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

  EventFilter events_;
  std::optional<Clock::time_point> stopped_at_;
};

class Supervisor {
 public:
  explicit Supervisor(const LaunchOptions& options)
      : options_(options),
        resizer_(options),
        first_host_(resizer_.listed_hosts().front().name),
        is_trainer_(options.names_a_trainer()) {
    sigemptyset(&signals_);
    for (const int number : {SIGINT, SIGTERM, SIGUSR1, SIGHUP}) {
      struct sigaction inherited{};
      ::sigaction(number, nullptr, &inherited);
      // Under nohup, HUP stays ignored.
      if (number != SIGHUP || inherited.sa_handler != SIG_IGN) sigaddset(&signals_, number);
    }
    ::sigprocmask(SIG_BLOCK, &signals_, nullptr);
    ::signal(SIGPIPE, SIG_IGN);
    if (options.uses_allocation()) prepare_allocation_for_mpirun();
  }

  int run() {
    const int result = start_and_restart();
    finish_teardown();
    return result;
  }

 private:
  int start_and_restart() {
    int failures_in_a_row = 0;
    bool resized = false;
    for (int restarts = 0;;) {
      const auto began = Clock::now();
      const int result = attempt();
      if (stop_asked_ || (std::exchange(stop_wanted_, false) && is_final(result))) return result;
      const bool stopped_to_resize = std::exchange(resizing_, false) && result == code(ExitCode::kStopped);
      const bool was_resized = std::exchange(resized, stopped_to_resize);
      if (stopped_to_resize || (result == code(ExitCode::kBadInput) && resizer_.falls_back(was_resized)))
        continue;
      if (is_final(result) || restarts == options_.max_restarts) return result;
      if (std::exchange(survivors_saved_, false) || since(began) > kHealthyRun) failures_in_a_row = 0;
      const Seconds delay =
          failures_in_a_row == 0
              ? Seconds(0)
              : std::min(kLongestBackoff, options_.backoff * std::exp2(std::min(failures_in_a_row - 1, 30)));
      ++failures_in_a_row;
      if (delay > Seconds(0)) finish_teardown();
      log::warn("the job failed with exit code {}; restart {} of {} in {:g} s", result, ++restarts,
                options_.max_restarts, delay.count());
      tell_caller(LauncherEvent::RESTARTING);
      for (const auto waiting = Clock::now(); since(waiting) < delay && !stop_asked_;) take_signal(kTick);
    }
  }

  int attempt() {
    try {
      if (!stop_asked_) placement_ = resizer_.plan();
    } catch (const Error& error) {
      if (placement_.hosts.empty()) throw;  // The first start is not retried.
      log::error("{}", error.what());       // A host may be back by the next try.
      return code(error.code());
    }
    take_signal(Seconds(0));
    if (stop_asked_) return code(ExitCode::kStopped);
    if (!placement_.default_used.empty())
      log::info("starting {}: {}", count_of(std::ssize(placement_.host_of_rank), "rank"),
                placement_.default_used);

    const MemoryFile hostfile(to_hostfile(placement_.hosts));
    Command command = mpirun_command(options_, placement_, hostfile.path());
    if (const std::string host = placement_.host_names().front(); host != first_host_) {
      log::warn("rank 0 moves from {} to {}, which needs a run folder that both share", first_host_, host);
      earlier_first_host_ = std::exchange(first_host_, host);
    }
    // This is sent even if rank 0 has moved back, since a host that was down may not have mounted the folder.
    if (!earlier_first_host_.empty())
      command.insert(command.begin() + 1,
                     {"-x", fmt::format("{}={}", kEarlierFirstHostVariable, earlier_first_host_)});
    if (placement_.is_on_one_host() && is_local(placement_.host_names().front()))
      command = with_preloaded(std::move(command), loopback_library_.path());
    auto mpirun = std::make_unique<Mpirun>(command);
    const int result = watch(*mpirun);
    // The next start need not wait for mpirun to end the ranks, as it waits for their ports and lock itself.
    finish_teardown();
    ending_ = std::move(mpirun);
    ending_since_ = Clock::now();
    return result;
  }

  void tend_teardown(Seconds patience) {
    if (!ending_) return;
    const bool ended = ending_->exit_code().has_value();
    const bool silent = !ending_->relay(ended ? Seconds(0) : patience);
    if ((ended && silent) || since(ending_since_) > kTeardownTime) ending_.reset();
  }

  void finish_teardown() {
    while (ending_) tend_teardown(kTick);
  }

  // Relays mpirun's output and acts on the ranks' events. Returns whether there was any output.
  bool follow(Mpirun& mpirun, Seconds patience) {
    const bool wrote = mpirun.relay(patience);
    if (const auto started = mpirun.take(LauncherEvent::TRAINER_STARTED)) {
      is_trainer_ = true;
      resizer_.limit_ranks(started->ranks());
    }
    while (const auto locked = mpirun.take(LauncherEvent::FOLDER_LOCKED)) ownership_.take(locked->folder());
    stop_wanted_ = stop_wanted_ || mpirun.saw(LauncherEvent::STOP_WANTED);
    survivors_saved_ = survivors_saved_ || mpirun.saw(LauncherEvent::SURVIVORS_SAVED);
    return wrote;
  }

  int watch(Mpirun& mpirun) {
    Clock::time_point reminded;
    while (!mpirun.exit_code()) {
      follow(mpirun, kTick);
      if (mpirun.saw(LauncherEvent::RANK_LOST)) return code(ExitCode::kRankLost);
      mpirun.keep_awake();
      tend_teardown(Seconds(0));
      take_signal(Seconds(0));
      consider_resizing(mpirun);
      if (interrupts_ > 1) return end_now(mpirun, kInterrupted);
      if (!stop_asked_ && !resizing_) continue;
      if (stop_asked_ && since(asked_at_) > options_.grace) {
        log::error(
            "the ranks did not save within --grace of {:g} s; the run will go on from its last checkpoint",
            options_.grace.count());
        return end_now(mpirun, code(ExitCode::kRankLost));
      }
      // TERM would make mpirun kill the ranks. It forwards USR1, but only to ranks that have started.
      if (since(reminded) > kReminderInterval) {
        mpirun.signal(SIGUSR1);
        reminded = Clock::now();
      }
    }
    for (bool more = true; more;) more = follow(mpirun, Seconds(0));
    const int result = mpirun.exit_code().value_or(0);
    if (!is_trainer_) return result;
    if (mpirun.was_killed() && result != 128 + SIGUSR1) return outlive(result - 128);
    // A trainer that USR1 could kill had not begun to train.
    if ((stop_asked_ || resizing_) && result == 128 + SIGUSR1) return code(ExitCode::kStopped);
    return result == 128 + SIGKILL ? code(ExitCode::kRankLost) : result;
  }

  // Ranks that have lost their mpirun save and stop by themselves, and their output is lost with it.
  int outlive(int signal) {
    log::error("mpirun died of signal {} ({}); the ranks on its host save and stop", signal,
               ::strsignal(signal));
    for (const auto began = Clock::now();
         ownership_.is_in_use() && since(began) < options_.grace && interrupts_ < 2;)
      take_signal(kTick);
    return code(ExitCode::kRankLost);
  }

  static int end_now(Process& mpirun, int result) {
    mpirun.signal(SIGTERM);
    return result;
  }

  void take_signal(Seconds patience) {
    const timespec time{0, std::chrono::duration_cast<std::chrono::nanoseconds>(patience).count()};
    const int number = ::sigtimedwait(&signals_, nullptr, &time);
    if (number < 0) return;
    if (number == SIGINT) ++interrupts_;
    if (std::exchange(stop_asked_, true)) return;
    asked_at_ = Clock::now();
    log::info("asking the ranks to save and stop{}",
              number == SIGINT ? "; interrupt again to stop at once" : "");
  }

  void consider_resizing(Mpirun& mpirun) {
    const bool can_resume = is_trainer_ || options_.min_ranks || options_.max_restarts > 0;
    if (!can_resume || resizing_ || stop_asked_) return;
    const auto wish = mpirun.take(LauncherEvent::RESIZE_WANTED);
    resizing_ = wish ? resizer_.accepts(wish->ranks()) : resizer_.has_better_plan();
    if (wish && !resizing_) mpirun.signal(SIGUSR2);
  }

  const LaunchOptions& options_;
  Ownership ownership_;
  Resizer resizer_;
  std::string first_host_;          // This is the host of rank 0.
  std::string earlier_first_host_;  // This is rank 0's previous host, once it has moved.
  bool is_trainer_;
  sigset_t signals_{};
  MemoryFile loopback_library_{loopback_library()};
  Placement placement_;
  std::unique_ptr<Mpirun> ending_;  // The previous mpirun may still be ending its ranks.
  Clock::time_point ending_since_;
  bool stop_asked_ = false;
  bool stop_wanted_ = false;  // Someone else has asked the ranks to stop.
  bool resizing_ = false;
  bool survivors_saved_ = false;
  int interrupts_ = 0;
  Clock::time_point asked_at_;
};

}  // namespace

int supervise(const LaunchOptions& options) { return Supervisor(options).run(); }

int doctor(LaunchOptions options) {
  if (options.command.empty()) options.command = {"trainer"};
  const Hosts hosts = requested_hosts(options);
  const auto replies = run_on_hosts(hosts, options, shell_quoted({program_path(options), "--version"}));
  bool ready = true;
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    std::string problem = replies[i].failure;
    if (problem.empty() && !replies[i].last_line.ends_with(fmt::format(" {}", version()))) {
      problem = fmt::format("it has {}, but this is version {}", replies[i].last_line, version());
    }
    fmt::print("{:<8}host {}: {}\n", problem.empty() ? "ok" : "FAILED", hosts[i].name,
               problem.empty() ? replies[i].last_line : problem);
    ready = ready && problem.empty();
  }
  std::fflush(stdout);
  if (!ready) throw bad_input("the hosts are not ready; see the rows marked FAILED");
  options.command.emplace_back("--mode=doctor");
  options.max_restarts = 0;
  return supervise(options);
}

}  // namespace lockstep

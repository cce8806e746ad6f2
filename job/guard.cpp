#include "job/guard.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <sstream>
#include <thread>

#include "base/child.h"
#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "proto/json.h"

namespace lockstep {
namespace {

constexpr Seconds kAnswerTime{1};
constexpr Seconds kSurvivorsInterval{0.5};
constexpr int kBriefingPollMilliseconds = 50;
// This variable carries the pids of the guard and of mpirun, and the briefing's descriptor, across an exec.
constexpr const char* kGuardVariable = "LOCKSTEP_GUARD";

// The rank keeps this pipe open until it has written the briefing.
Descriptor& briefing_pipe() {
  static Descriptor pipe;
  return pipe;
}

// Hides the guard from anyone who looks for a rank by its name or environment, to signal or debug it.
void step_aside() {
  ::prctl(PR_SET_NAME, "rank-guard");
  for (char* const* entry = environ; *entry != nullptr; ++entry) std::memset(*entry, 0, std::strlen(*entry));
  ::clearenv();
}

bool has_exited(pid_t rank) {
  siginfo_t end{};
  return ::waitid(P_PID, rank, &end, WEXITED | WNOHANG | WNOWAIT) != 0 || end.si_pid != 0;
}

// The briefing ends with a zero byte, since a script's own children may keep the pipe open.
std::string read_briefing(const Descriptor& pipe, pid_t rank) {
  std::string text;
  std::array<char, 4096> piece{};
  while (!text.ends_with('\0')) {
    pollfd ready{pipe.get(), POLLIN, 0};
    if (::poll(&ready, 1, kBriefingPollMilliseconds) <= 0) {
      if (has_exited(rank)) return {};
      continue;
    }
    const ssize_t count = ::read(pipe.get(), piece.data(), piece.size());
    if (count <= 0) return {};
    text.append(piece.data(), count);
  }
  text.pop_back();
  return text;
}

void wait_for_survivors(const std::string& briefing, int signal) {
  JobHandle job;
  std::string rank;
  std::istringstream words(briefing);
  if (!(words >> rank >> job.token) || !from_json(briefing.substr(words.tellg()), job.cluster)) return;
  job.ask_all({"POST", "/killed", {{"rank", rank}, {"signal", std::to_string(signal)}}}, kAnswerTime);
  while (
      std::ranges::any_of(job.statuses(kAnswerTime), [](const auto& status) { return status.has_value(); }))
    std::this_thread::sleep_for(kSurvivorsInterval);
}

void unblock(int signal) {
  sigset_t mask;
  sigemptyset(&mask);
  sigaddset(&mask, signal);
  ::sigprocmask(SIG_UNBLOCK, &mask, nullptr);
}

[[noreturn]] void die_of(int signal) {
  const rlimit no_core{};  // The rank has already dumped its core.
  ::setrlimit(RLIMIT_CORE, &no_core);
  ::signal(signal, SIG_DFL);
  ::raise(signal);
  unblock(signal);
  std::_Exit(128 + signal);
}

// This is a global because a signal handler can reach nothing else.
pid_t guarded_rank = 0;

// A rank that mpirun had begun to end may be frozen, and must not keep the run folder from the next start.
void on_death_of_mpirun(int /*number*/) {
  sigset_t pending;
  ::sigpending(&pending);
  ::kill(guarded_rank, sigismember(&pending, SIGTERM) != 0 ? SIGKILL : SIGUSR1);
}

[[noreturn]] void guard(pid_t rank, const Descriptor& pipe) {
  step_aside();
  unblock(SIGRTMIN);
  const std::string briefing = read_briefing(pipe, rank);
  // Before the briefing, the rank had nothing to save, so mpirun's death simply ended both processes.
  guarded_rank = rank;
  ::signal(SIGRTMIN, on_death_of_mpirun);
  int status = 0;
  ::waitpid(rank, &status, 0);
  if (WIFEXITED(status)) std::_Exit(WEXITSTATUS(status));
  wait_for_survivors(briefing, WTERMSIG(status));
  die_of(WTERMSIG(status));
}

}  // namespace

void prepare_to_outlive_mpirun() {
  ::signal(SIGPIPE, SIG_IGN);  // The rank's output is piped through mpirun.
  // Open MPI aborts a rank once PMIx reports the loss of mpirun. This delays that report by 600 seconds.
  ::setenv("PMIX_MCA_pmix_event_caching_window", "600", 0);
}

// A frozen rank can't act on the signal, but the kernel ends it with HUP, as in any orphaned process group.
void stop_when_mpirun_dies() {
  if (::getppid() == first_parent()) ::prctl(PR_SET_PDEATHSIG, SIGUSR1);
}

void fork_guard() {
  std::error_code ignored;
  if (std::distance(fs::directory_iterator("/proc/self/task", ignored), {}) != 1) return;
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw failure("cannot make a pipe: {}", describe_errno());
  const Descriptor read_end(ends[0]);
  briefing_pipe() = Descriptor(ends[1]);

  // mpirun signals the whole process group, so the guard blocks signals and need not forward them.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  ::sigprocmask(SIG_BLOCK, &all, &before);
  ::prctl(PR_SET_PDEATHSIG, SIGRTMIN);
  first_parent();  // This caches the launcher's pid, through which the rank finds its terminal and cores.
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw failure("cannot start the rank under its guard: {}", describe_errno());
  if (child > 0) {
    briefing_pipe() = Descriptor();
    guard(child, read_end);
  }
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) std::_Exit(static_cast<int>(ExitCode::kRankLost));
  ::sigprocmask(SIG_SETMASK, &before, nullptr);
}

void run_under_guard(std::vector<std::string> command) {
  fork_guard();
  const int pipe = briefing_pipe().get();
  ::fcntl(pipe, F_SETFD, 0);
  ::setenv(kGuardVariable, fmt::format("{} {} {}", ::getppid(), first_parent(), pipe).c_str(), 1);
  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  ::execvp(arguments[0], arguments.data());
  throw bad_input("cannot start {}: {}", command[0], describe_errno());
}

bool adopt_guard() {
  pid_t guard = 0;
  pid_t launcher = 0;
  int pipe = -1;
  std::istringstream(environment_value(kGuardVariable).value_or("")) >> guard >> launcher >> pipe;
  if (guard != ::getppid()) return false;
  ::fcntl(pipe, F_SETFD, FD_CLOEXEC);
  briefing_pipe() = Descriptor(pipe);
  first_parent() = launcher;
  return true;
}

void brief_guard(const JobHandle& job, int rank) {
  if (const Descriptor pipe = std::exchange(briefing_pipe(), Descriptor()))
    ::dprintf(pipe.get(), "%d %s %s%c", rank, job.token.c_str(), to_json(job.cluster).c_str(), '\0');
}

}  // namespace lockstep

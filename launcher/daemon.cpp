#include "launcher/daemon.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/network.h"
#include "job/run_folder.h"
#include "launcher/process.h"
#include "launcher/supervisor.h"
#include "proto/command_line.h"

namespace lockstep {
namespace {

constexpr Seconds kStartPatience{30};

fs::path run_folder_of(const LaunchOptions& options) {
  const fs::path here = fs::current_path();
  if (!options.working_folder.empty()) fs::current_path(options.working_folder);
  // The parser gets no lists of valid names, since only the trainer knows its registry.
  const CommandLine line = parse_command_line({options.command.begin() + 1, options.command.end()}, {});
  if (line.action != CommandLine::Action::kRun) throw bad_input("--detach needs a command that trains");
  fs::path folder = fs::absolute(line.configuration.values.trainer().model_dir());
  fs::current_path(here);
  return folder;
}

// A record lock is used instead of a pid file, since the kernel names its holder and never a stale one. The
// file holds the host's name, since Lustre also reports the pid of a process on another host.
struct flock whole_file() { return {.l_type = F_WRLCK, .l_whence = SEEK_SET}; }

[[noreturn]] void run_in_background(const LaunchOptions& options, const RunFolder& folder) {
  ::setsid();
  int result = 0;
  try {
    const Descriptor lock(::open(folder.launcher_lock().c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    const Descriptor output(
        ::open(folder.launcher_log().c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    const Descriptor nothing(::open("/dev/null", O_RDONLY | O_CLOEXEC));
    struct flock region = whole_file();
    if (!output || ::fcntl(lock.get(), F_SETLK, &region) != 0)
      throw failure("cannot use {}: {}", folder.logs().string(), describe_errno());
    if (::ftruncate(lock.get(), 0) == 0) ::dprintf(lock.get(), "%s", host_name().c_str());
    ::dup2(nothing.get(), STDIN_FILENO);
    ::dup2(output.get(), STDOUT_FILENO);
    ::dup2(output.get(), STDERR_FILENO);
    result = supervise(options);
    log::info("the job ended with exit code {}", result);
  } catch (const std::exception& error) {
    log::error("{}", error.what());
    result = static_cast<int>(exit_code_of(error));
  }
  std::_Exit(result);
}

}  // namespace

std::optional<Daemon> daemon_of(const fs::path& run_folder) {
  const fs::path path = RunFolder{run_folder}.launcher_lock();
  const Descriptor lock(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct flock region = whole_file();
  if (::fcntl(lock.get(), F_GETLK, &region) != 0 || region.l_type == F_UNLCK) return std::nullopt;
  // A pid is meaningful only on the host that the file names.
  const bool is_here = region.l_pid > 0 && try_read_file(path) == host_name();
  return Daemon{is_here ? std::optional(region.l_pid) : std::nullopt};
}

int detach(const LaunchOptions& options) {
  const RunFolder folder{run_folder_of(options)};
  if (daemon_of(folder.root))
    throw bad_input("another trainrun is running the job in {}", folder.root.string());
  make_folder(folder.logs());
  const auto earlier_token = try_read_file(folder.token());
  const auto earlier_cluster = try_read_file(folder.cluster());
  const std::size_t earlier_log = try_read_file(folder.launcher_log()).value_or("").size();

  const pid_t child = ::fork();
  if (child < 0) throw failure("cannot detach: {}", describe_errno());
  if (child == 0) run_in_background(options, folder);

  const auto is_up = [&] {
    return try_read_file(folder.token()) != earlier_token &&
           try_read_file(folder.cluster()) != earlier_cluster;
  };
  for (const auto began = Clock::now(); !is_up() && since(began) < kStartPatience;) {
    if (int status = 0; ::waitpid(child, &status, WNOHANG) == child) {
      fmt::print(stderr, "{}", read_file(folder.launcher_log()).substr(earlier_log));
      return WIFEXITED(status) ? WEXITSTATUS(status) : static_cast<int>(ExitCode::kFailed);
    }
    std::this_thread::sleep_for(Seconds(0.05));
  }
  fmt::print("{} in the background as process {}; see: trainrun status|logs|stop {}\n",
             is_up() ? "running" : "still starting", child, shell_quoted({folder.root}));
  return 0;
}

}  // namespace lockstep

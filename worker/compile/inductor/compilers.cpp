#include "worker/compile/inductor/compilers.h"

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <list>
#include <thread>

#include "base/child.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "worker/compile/inductor/library.h"

namespace lockstep::inductor {
namespace {

constexpr Seconds kPoll{0.05};

fs::path path_of(const Descriptor& file) { return fmt::format("/proc/self/fd/{}", file.get()); }

// A CompilerProcess is one run of python/lockstep/_inductor/__main__.py.
class CompilerProcess {
 public:
  CompilerProcess(std::string python, std::string_view order)
      : python_(std::move(python)), output_(::memfd_create("lockstep-compiler", MFD_CLOEXEC)) {
    const Descriptor input(::memfd_create("lockstep-jobs", MFD_CLOEXEC));
    if (!input || !output_) throw failure("cannot start a compiler: {}", describe_errno());
    OutputFile::append_to(path_of(input)).write(order);
    leader_ = spawn_in_own_group(
        {"env", "PYTHONSAFEPATH=1", python_, "-m", "lockstep._inductor", std::to_string(::getpid())},
        {{STDIN_FILENO, input.get()}, {STDOUT_FILENO, output_.get()}, {STDERR_FILENO, output_.get()}});
  }
  CompilerProcess(const CompilerProcess&) = delete;
  CompilerProcess& operator=(const CompilerProcess&) = delete;
  ~CompilerProcess() { end_group(leader_); }

  // Returns how the process ended, if it has. Only the destructor reaps it, so its pid is not reused.
  std::optional<siginfo_t> end() const {
    siginfo_t found{};
    const bool ended =
        ::waitid(P_PID, leader_, &found, WEXITED | WNOHANG | WNOWAIT) == 0 && found.si_pid != 0;
    return ended ? std::optional(found) : std::nullopt;
  }

  Error explain(const siginfo_t& end) const {
    constexpr int kUnusable = 2;
    if (end.si_code != CLD_EXITED)
      return failure("--compile: {} was killed by signal {}; it may be short of memory", python_,
                     end.si_status);
    const std::vector<std::string> lines = split(read_file(path_of(output_)), "\n");
    const std::string last =
        lines.empty() ? fmt::format("it exited with code {}", end.si_status) : lines.back();
    if (end.si_status == kUnusable) return bad_input("--compile can't use {}: {}", python_, last);
    return bad_input(
        "--compile can't run {}: {}; --python names an interpreter, which needs torch and the lockstep "
        "package",
        python_, last);
  }

 private:
  std::string python_;
  Descriptor output_;
  pid_t leader_ = 0;
};

}  // namespace

bool CompilerTask::is_done() const { return fs::exists(folder / kManifestFile); }

void run_compilers(const std::vector<CompilerTask>& jobs, const Settings& settings, at::Device device) {
  if (jobs.empty()) return;
  make_folder(settings.cache);
  log::info("compiling {} with TorchInductor, into {}", count_of(std::ssize(jobs), "block"),
            settings.cache.string());
  nlohmann::json order{{"device", device.str()}};
  for (const CompilerTask& job : jobs)
    order["jobs"].push_back(
        {{"request", job.request}, {"hints", job.hints}, {"folder", job.folder.string()}});
  std::list<CompilerProcess> processes;
  while (std::ssize(processes) < std::min<std::int64_t>(std::ssize(jobs), settings.processes))
    processes.emplace_back(settings.python, dump_json(order));

  const auto began = Clock::now();
  std::list<CompilerTask> left(jobs.begin(), jobs.end());
  // Idle time is counted in polls, so that a job that is suspended as a whole does not time out on waking.
  for (Seconds idle(0); !left.empty(); idle += kPoll) {
    std::this_thread::sleep_for(kPoll);
    settings.while_waiting();
    // A process that exits normally has seen every job done, so an exit with jobs left is a fault.
    std::optional<Error> fault;
    for (const CompilerProcess& process : processes) {
      if (const auto end = process.end()) fault = process.explain(*end);
    }
    std::size_t done = jobs.size() - left.size();
    left.remove_if([&](const CompilerTask& job) {
      if (!job.is_done()) return false;
      log::info("compiled {} of {} after {:.0f} s: {}", ++done, jobs.size(), since(began).count(), job.name);
      idle = {};
      return true;
    });
    if (fault && !left.empty()) throw Error(*fault);
    if (idle > settings.timeout)
      throw failure("--compile: {} is not compiled after {:g} s; --io_timeout sets that limit",
                    left.front().name, settings.timeout.count());
  }
}

}  // namespace lockstep::inductor

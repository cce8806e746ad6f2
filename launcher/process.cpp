#include "launcher/process.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "base/error.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr int kCannotExecute = 127;

// This runs between fork and exec, where a process with threads may make system calls and nothing else.
[[noreturn]] void become(char* const* arguments, pid_t parent, int output, Process::Capture capture) {
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  if (::getppid() != parent) ::_exit(kCannotExecute);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  ::signal(SIGPIPE, SIG_DFL);
  // Reading a terminal from a background process group would stop the child.
  if (capture == Process::Capture::kAllOutput || ::isatty(STDIN_FILENO) != 0)
    ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  if (capture == Process::Capture::kAllOutput) ::dup2(output, STDOUT_FILENO);
  ::dup2(output, STDERR_FILENO);
  ::execvp(arguments[0], arguments);
  ::_exit(kCannotExecute);
}

}  // namespace

Process::Process(const Command& command, Capture capture) {
  Command words = command;
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](std::string& word) { return word.data(); });
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw failure("cannot make a pipe: {}", describe_errno());
  output_ = Descriptor(ends[0]);
  const Descriptor child_end(ends[1]);
  const pid_t parent = ::getpid();
  pid_ = ::fork();
  if (pid_ < 0) throw failure("cannot start {}: {}", command.front(), describe_errno());
  if (pid_ == 0) become(arguments.data(), parent, child_end.get(), capture);
  ::setpgid(pid_, pid_);
}

Process::~Process() {
  ::kill(-pid_, SIGKILL);  // The group may outlive its leader, as an ssh to an unreachable host does.
  if (!exit_code_) ::waitpid(pid_, nullptr, 0);
}

std::string Process::read(Seconds patience) {
  pollfd readable{output_.get(), POLLIN, 0};
  if (::poll(&readable, 1, static_cast<int>(patience.count() * 1000)) <= 0) return "";
  std::string text(std::size_t{1} << 16, '\0');
  const ssize_t count = ::read(output_.get(), text.data(), text.size());
  if (count == 0) output_ = Descriptor();  // After the end of the output, poll() only sleeps.
  text.resize(std::max<ssize_t>(count, 0));
  return text;
}

std::optional<int> Process::exit_code() {
  int status = 0;
  if (!exit_code_ && ::waitpid(pid_, &status, WNOHANG) == pid_) {
    was_killed_ = WIFSIGNALED(status);
    exit_code_ = was_killed_ ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
  }
  return exit_code_;
}

bool Process::was_stopped() const {
  siginfo_t change{};
  return !exit_code_ && ::waitid(P_PID, pid_, &change, WSTOPPED | WNOHANG) == 0 && change.si_pid == pid_;
}

void Process::signal(int number) {
  if (!exit_code()) ::kill(pid_, number);
}

Outcome run_briefly(const Command& command, Seconds timeout) {
  Process process(command, Process::Capture::kAllOutput);
  Outcome outcome;
  for (const auto began = Clock::now(); !outcome.exit_code && since(began) < timeout;) {
    outcome.exit_code = process.exit_code();
    outcome.output += process.read(Seconds(outcome.exit_code ? 0 : 0.01));
  }
  return outcome;
}

std::string find_program(const std::string& name) {
  auto folders = split(environment_value("PATH").value_or(""), ":");
  folders.insert(folders.begin(), fs::read_symlink("/proc/self/exe").parent_path());
  for (const fs::path folder : folders) {
    if (::access((folder / name).c_str(), X_OK) == 0 && !fs::is_directory(folder / name))
      return fs::absolute(folder / name);
  }
  return "";
}

std::string shell_quoted(const Command& command) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("_-+=:,./@%").find(static_cast<char>(c)) != std::string_view::npos;
  };
  Command words;
  for (const std::string& word : command) {
    std::string quoted = "'";
    for (const char c : word) quoted += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
    words.push_back(!word.empty() && std::ranges::all_of(word, plain) ? word : quoted + "'");
  }
  return fmt::format("{}", fmt::join(words, " "));
}

}  // namespace lockstep

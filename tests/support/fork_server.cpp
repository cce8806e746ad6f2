// Runs the trainer in a forked process for each request, since loading LibTorch is half of a short run.
//
// A request is a line of JSON on standard input. The answer is a line with the process's id, and another with
// its wait status once it has ended. tests/fork_server.py is the client.

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <iostream>

#include "base/json.h"
#include "worker/trainer/trainer.h"

namespace {

[[noreturn]] void run(const nlohmann::json& request) {
  ::setsid();
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  for (const auto& [name, stream] : {std::pair{"stdout", STDOUT_FILENO}, std::pair{"stderr", STDERR_FILENO}})
    ::dup2(::open(request[name].get<std::string>().c_str(), O_WRONLY | O_CLOEXEC), stream);
  std::filesystem::current_path(request["cwd"].get<std::string>());
  const int code = lockstep::run_trainer(request["arguments"], lockstep::built_ins());
  std::fflush(nullptr);
  std::_Exit(code);
}

}  // namespace

int main() try {
  for (std::string line; std::getline(std::cin, line);) {
    const pid_t pid = ::fork();
    if (pid == 0) run(lockstep::parse_json(line, "a request"));
    std::cout << pid << '\n' << std::flush;
    int status = 0;
    ::waitpid(pid, &status, 0);
    std::cout << status << '\n' << std::flush;
  }
} catch (...) {
  std::terminate();
}

#include "base/child.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/error.h"

namespace lockstep {

pid_t spawn_in_own_group(std::vector<std::string> command, const std::map<int, int>& descriptors) {
  posix_spawn_file_actions_t files;
  ::posix_spawn_file_actions_init(&files);
  ::posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  for (const auto [theirs, ours] : descriptors) ::posix_spawn_file_actions_adddup2(&files, ours, theirs);

  posix_spawnattr_t attributes;
  ::posix_spawnattr_init(&attributes);
  sigset_t none;
  ::sigemptyset(&none);
  ::posix_spawnattr_setsigmask(&attributes, &none);
  ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& word) { return word.data(); });
  pid_t child = 0;
  const int error = ::posix_spawnp(&child, arguments[0], &files, &attributes, arguments.data(), environ);
  ::posix_spawnattr_destroy(&attributes);
  ::posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw failure("cannot start {}: {}", command[0], describe_errno(error));
  return child;
}

pid_t& first_parent() {
  static pid_t parent = ::getppid();
  return parent;
}

void end_group(pid_t leader) {
  ::kill(-leader, SIGKILL);
  TEMP_FAILURE_RETRY(::waitpid(leader, nullptr, 0));
}

}  // namespace lockstep

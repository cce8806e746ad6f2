#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/time.h"

namespace lockstep {

using Command = std::vector<std::string>;

// Runs a child in its own process group, so that a terminal's signals reach only the launcher. The child gets
// TERM when the thread that started it dies, however that happens, and KILL from the destructor.
class Process {
 public:
  enum class Capture : std::uint8_t { kErrors, kAllOutput };

  Process(const Command& command, Capture capture);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  // Returns the child's new output, after waiting up to `patience` for any.
  std::string read(Seconds patience);
  // Returns nothing while the child runs, and 128 plus the signal if it was killed.
  std::optional<int> exit_code();
  bool was_killed() const { return was_killed_; }
  // Returns whether a signal has stopped the child since the last call.
  bool was_stopped() const;
  void signal(int number);

 private:
  pid_t pid_ = 0;
  Descriptor output_;
  std::optional<int> exit_code_;
  bool was_killed_ = false;
};

struct Outcome {
  std::optional<int> exit_code;  // The code is empty if the command timed out.
  std::string output;
};
Outcome run_briefly(const Command& command, Seconds timeout);

// Returns the absolute path of a program beside this one, or else on PATH, or "" if there is none.
std::string find_program(const std::string& name);

std::string shell_quoted(const Command& command);

}  // namespace lockstep

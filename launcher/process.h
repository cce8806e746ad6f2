#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "base/time.h"

namespace lockstep {

using Command = std::vector<std::string>;

// A child in a process group of its own, so that a terminal's signals reach only the launcher. It gets TERM
// when the thread that started it dies, however that happens, and KILL when this is destroyed.
class Process {
 public:
  enum class Capture : std::uint8_t { kErrors, kAllOutput };

  Process(const Command& command, Capture capture);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  // What it has written, after waiting up to `patience` for any.
  std::string read(Seconds patience);
  // 128 plus the signal, for one that was killed.
  std::optional<int> exit_code();
  bool was_killed() const { return was_killed_; }
  // Whether a signal has stopped it since the last call.
  bool was_stopped() const;
  void signal(int number);

 private:
  pid_t pid_ = 0;
  Descriptor output_;
  std::optional<int> exit_code_;
  bool was_killed_ = false;
};

struct Outcome {
  std::optional<int> exit_code;  // empty if it ran out of time
  std::string output;
};
Outcome run_briefly(const Command& command, Seconds timeout);

// The absolute path of a program beside this one, or else on PATH; empty if there is none.
std::string find_program(const std::string& name);

std::string shell_quoted(const Command& command);

}  // namespace lockstep

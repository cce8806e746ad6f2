#pragma once

#include <functional>
#include <thread>

#include "base/error.h"
#include "base/time.h"

namespace lockstep {

// Logs `message` and ends the process at once, without unwinding: other threads may be blocked for good.
[[noreturn]] void exit_now(ExitCode code, std::string_view message);

// Sleeps, and returns false if it was woken by a stop request.
bool sleep_unless_stopped(const std::stop_token& stop, Seconds duration);

// Gives a deadline to a call that has none: it runs `ring` on another thread, unless it is destroyed in time.
class Alarm {
 public:
  Alarm(Seconds delay, std::function<void()> ring);

 private:
  std::jthread thread_;
};

}  // namespace lockstep

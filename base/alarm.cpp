#include "base/alarm.h"

#include <condition_variable>
#include <cstdlib>
#include <mutex>

#include "base/log.h"

namespace lockstep {

void exit_now(ExitCode code, std::string_view message) {
  log::error("{}", message);
  std::_Exit(static_cast<int>(code));
}

bool sleep_unless_stopped(const std::stop_token& stop, Seconds duration) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any().wait_for(lock, stop, duration, [] { return false; });
  return !stop.stop_requested();
}

Alarm::Alarm(Seconds delay, std::function<void()> ring)
    : thread_([delay, ring = std::move(ring)](const std::stop_token& stop) {
        if (sleep_unless_stopped(stop, delay)) ring();
      }) {}

}  // namespace lockstep

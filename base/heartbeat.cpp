#include "base/heartbeat.h"

#include <fmt/format.h>

#include "base/error.h"

namespace lockstep {

void Heartbeat::excuse(Seconds ago) {
  last_excuse_ =
      std::max(last_excuse_.load(), Clock::now() - std::chrono::duration_cast<Clock::duration>(ago));
}

void Heartbeat::check_interrupt() const {
  if (interrupted_) throw Error(ExitCode::kRankLost, "the job has lost a rank");
}

void Heartbeat::note_collective(std::string_view name, std::size_t bytes) {
  beat();
  const std::scoped_lock lock(mutex_);
  ++collectives_;
  last_name_ = name;
  last_bytes_ = bytes;
}

std::int64_t Heartbeat::collectives_started() const {
  const std::scoped_lock lock(mutex_);
  return collectives_;
}

std::string Heartbeat::last_collective() const {
  const std::scoped_lock lock(mutex_);
  if (collectives_ == 0) return "none";
  return fmt::format("#{} {} of {} bytes", collectives_, last_name_, last_bytes_);
}

}  // namespace lockstep

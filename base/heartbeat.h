#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include "base/time.h"

namespace lockstep {

// If a short sleep takes this long, the process was suspended.
constexpr Seconds kSuspensionGap{1};

// Tracks a rank's signs of life. Deadlines count from the last beat, so slow work that makes progress is not
// a stall. The class is thread-safe.
class Heartbeat {
 public:
  void beat() { last_beat_ = Clock::now(); }
  Seconds local_silence() const { return since(last_beat_); }
  // Records that another rank made progress this long ago, which is a reason to keep waiting.
  void excuse(Seconds ago);
  Seconds silence() const { return std::min(local_silence(), since(last_excuse_)); }

  void set_waiting(bool waiting) { waiting_ = waiting; }
  bool waiting() const { return waiting_; }

  // Makes check_interrupt() throw, which brings the training thread out of its step after a rank is lost.
  void interrupt() { interrupted_ = true; }
  void check_interrupt() const;

  // `name` must be a literal.
  void note_collective(std::string_view name, std::size_t bytes);
  std::int64_t collectives_started() const;
  std::string last_collective() const;

 private:
  std::atomic<Clock::time_point> last_beat_{Clock::now()};
  std::atomic<Clock::time_point> last_excuse_{Clock::now()};
  std::atomic<bool> waiting_{false};
  std::atomic<bool> interrupted_{false};
  mutable std::mutex mutex_;
  std::int64_t collectives_ = 0;
  std::string_view last_name_;
  std::size_t last_bytes_ = 0;
};

}  // namespace lockstep
